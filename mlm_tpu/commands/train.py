"""`train`: from a config to a Hugging Face folder, carrying on where an earlier start left off."""

from contextlib import ExitStack, closing
from typing import Any

import jax

from mlm_tpu import console, storage
from mlm_tpu.commands import hosts
from mlm_tpu.commands.changes import changes
from mlm_tpu.commands.data_stats import account, warn_about_data
from mlm_tpu.commands.export import write_step
from mlm_tpu.commands.inspect import filled_in
from mlm_tpu.commands.job import Job
from mlm_tpu.commands.plan import describe_plan, plan_of, warn_about_plan
from mlm_tpu.commands.report import write_overview, write_report
from mlm_tpu.config.schema import Config
from mlm_tpu.distributed import cluster, devices, faults, preemption
from mlm_tpu.errors import UserError
from mlm_tpu.models.costs import train_flops
from mlm_tpu.runs.folder import ANOTHER_FOLDER
from mlm_tpu.tpu.chips import device_flops
from mlm_tpu.tracking.jsonl import Metrics
from mlm_tpu.training.checkpoints import Checkpoints
from mlm_tpu.training.compute import describe_attention, require_kernel_lengths
from mlm_tpu.training.evaluation import Evaluation, Score
from mlm_tpu.training.log import Log
from mlm_tpu.training.loop import Loop, out_of_patience
from mlm_tpu.training.profiling import Profiler
from mlm_tpu.training.programs import compilations
from mlm_tpu.training.speed import Speedometer
from mlm_tpu.training.step import State
from mlm_tpu.training.trainer import Setup


def train(config: Config, *, restart: bool = False) -> dict[str, Any]:
    """Train, or carry on, and return the summary. `restart` sets an earlier run aside first."""
    with faults.explained(), ExitStack() as held:
        hosts.start(config)
        with preemption.stopping_at_once():
            return _Training(hosts.claim_together(config, held, restart=restart)).run()


class _Training:
    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.manifest.config
        if self.config.train.early_stopping_patience and not job.records("validation"):
            raise UserError("train.early_stopping_patience needs validation.\nSet data.validation or data.holdout.")
        devices.keep_programs(job.data.cache.programs)
        self.setup = Setup(job.spec, self.config, jax.devices())
        self.checkpoints = Checkpoints(job.run.checkpoints, self.config.train.save_total_limit)
        self.position = self.checkpoints.latest_position()

    @property
    def stopped_early(self) -> bool:
        return out_of_patience(self.position, self.config.train.early_stopping_patience)

    @property
    def has_steps_left(self) -> bool:
        return self.position.step < self.job.steps and not self.stopped_early

    def run(self) -> dict[str, Any]:
        job, run = self.job, self.job.run
        if summary := cluster.on_leader(self._earlier_summary):
            console.say(f"The run has already ended, at step {self.position.step:,}. Its model is in {run.hf}")
            return summary
        plan = plan_of(job, jax.device_count())
        require_kernel_lengths(self.config.model, plan["buckets"])  # Before the validation step compiles.
        plan["attention"] = describe_attention(self.config.model, self.setup.placement, plan["buckets"])
        described = [*account(job), *describe_plan(plan)]
        console.say("\n".join(described))
        warn_about_data(job)
        warn_about_plan(job, plan)

        state = self._first_state()
        cluster.on_leader(lambda: run.write(job.manifest, None if job.earlier else job.tokenizer))
        cluster.on_leader(lambda: write_overview(job, plan, described))
        metrics = Metrics(run.metrics, run.tensorboard, self.position.step) if cluster.is_leader() else None
        with closing(Log(metrics, self.position, job.steps)) as log, compilations() as compiled:
            validation = self._evaluation("validation")
            if self.has_steps_left:
                state = self._loop(validation, log).run(state)
            summary = {"steps": self.position.step, "train_programs": len(compiled)}
            summary |= {key: plan[key] for key in ("buckets", "fill", "parameters")}
            summary |= self._finish(state, validation, log)
        cluster.on_leader(lambda: storage.write_json(run.summary, summary))
        cluster.on_leader(lambda: str(write_report(str(run.folder))))
        console.say(f"The model is in {run.hf}, and the curves in {run.report}")
        return summary

    def _loop(self, validation: Evaluation | None, log: Log) -> Loop:
        job, settings = self.job, self.config.train
        programs = self.setup.train_programs(job.train_loader).that_fit()
        if programs.passes > 1:
            console.say(f"A step takes {programs.passes} passes")
        peak = device_flops(jax.devices()[0].device_kind)
        speed = Speedometer(lambda b: train_flops(job.spec, b.length, b.targets), peak and peak * jax.device_count())
        profiler = Profiler(settings.profile_steps if cluster.is_leader() else None, job.run.tensorboard)
        parts = programs, validation, self.checkpoints, log, speed, profiler
        return Loop(settings, job.steps, *parts, self.position, self._samples)

    def _earlier_summary(self) -> dict[str, Any] | None:
        """That of a run which has nothing left to do. Refuses a config that cannot be this run's."""
        job, run, step = self.job, self.job.run, self.position.step
        if not job.earlier:
            return None
        changed = changes(job.earlier.config, self.config, ("optimizer.",))
        problem = None
        if not step and run.hf.exists():
            problem = "holds a finished model, but no checkpoint to carry on from"
        elif step > job.steps:
            problem = f"holds a run at step {step:,}, past the {job.steps:,} steps that this config asks for"
        elif changed and not self.has_steps_left:
            problem = f"holds another run, which has ended: {changed[0]}"
        if problem:
            raise UserError(f"output_dir {run.folder} {problem}.\n{ANOTHER_FOLDER}")
        for change in changed:
            console.warn(f"From step {step + 1:,} on, the optimizer differs: {change}.")
        if self.has_steps_left or not run.summary.exists() or not run.hf.exists():
            return None
        summary = storage.read_json(run.summary)
        return summary if summary["steps"] == step else None

    def _first_state(self) -> State:
        if not self.position.step:
            return self.setup.initial_state(self.job.loaded_weights() if self.config.model.init_from else None)
        with console.progress_bar(f"Resuming from step {self.position.step:,}"):
            state, self.position = self.checkpoints.resume(self.setup.state_shapes)
        return state

    def _finish(self, state: State, validation: Evaluation | None, log: Log) -> dict[str, Any]:
        """Score and export the last step, or the best one after early stopping."""
        job, position = self.job, self.position
        step, weights = position.step, state.weights
        if self.stopped_early and position.best_step:
            console.say(f"Stopped early: the validation loss was best at step {position.best_step:,}")
            step, weights = position.best_step, self.checkpoints.weights(position.best_step, self.setup.weight_shapes)
        summary: dict[str, Any] = {"tokens": position.tokens, "skipped_steps": position.skipped_steps}
        summary |= {"exported_step": step, "validation_loss": None}
        cluster.on_leader(lambda: write_step(job.run, job.manifest, self.checkpoints, step, job.run.hf), "the export")
        if validation:
            score = validation.run(weights)
            summary |= {"validation_loss": score.loss, "validation_accuracy": score.accuracy}
            console.say("\n".join(["", *self._samples(validation, score)]))
            entropy = summary["unigram_entropy"] = job.train_records.unigram_entropy
            console.say(f"Validation {score}; the corpus's unigram entropy is {entropy:.4f}")
        if test := self._evaluation("test"):
            score = test.run(weights)
            log.score(step, "test", score)
            summary |= {"test_loss": score.loss, "test_accuracy": score.accuracy}
        return summary

    def _samples(self, validation: Evaluation, score: Score) -> list[str]:
        samples = filled_in(self.job.tokenizer, validation.first_batch(), score.guesses)
        if cluster.is_leader():
            storage.write_json(self.job.run.samples, samples)
        return samples

    def _evaluation(self, split: str) -> Evaluation | None:
        if not self.job.records(split):
            return None
        return self.setup.evaluation(split, self.job.loader(split), self.job.data.source_names(split))
