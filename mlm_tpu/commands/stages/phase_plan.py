"""From a phase's inputs to its plan: the task, the model's spec, the dataset, the batches and the number of steps."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from mlm_tpu.batching.loader import Loader
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.batching.planner import BatchPlanner
from mlm_tpu.commands.stages.context import with_context, with_first_context
from mlm_tpu.commands.stages.dataset import Dataset, prepare_dataset
from mlm_tpu.commands.stages.inputs import RunInputs
from mlm_tpu.commands.stages.labelled_dataset import LabelledDataset, prepare_labelled_dataset
from mlm_tpu.commands.stages.loaders import make_loader
from mlm_tpu.commands.stages.model import new_model_spec, with_block
from mlm_tpu.commands.stages.phase_inputs import steps_done
from mlm_tpu.commands.stages.stores import Stores
from mlm_tpu.config.lengths import steps_for_tokens, steps_without_data
from mlm_tpu.config.optimizer import OptimizerConfig
from mlm_tpu.config.resolving import resolve_lr_schedule
from mlm_tpu.config.schema import Config
from mlm_tpu.models.costs import train_flops
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.runs.manifest import Manifest, Parent
from mlm_tpu.store.building.workers import EVERY_CORE, Workers
from mlm_tpu.tasks.rounding import as_fraction
from mlm_tpu.training.lr_extensions import plan_extensions


class ScheduleOrigin(NamedTuple):
    """The step from which a phase's learning-rate schedule counts, and the warm-up that it has there."""

    first_step: int
    warmup_steps: int


@dataclass(frozen=True)
class PhasePlan:
    """All that can be settled without a device. A run without `phases` is one phase."""

    inputs: RunInputs
    dataset: Dataset | LabelledDataset
    loader: Loader  # of the training split
    steps: int  # its own
    manifest: Manifest
    schedule_origin: ScheduleOrigin

    @property
    def config(self) -> Config:
        """Unlike the inputs' config, it has the lengths of the learning-rate schedule."""
        return self.manifest.config

    @property
    def spec(self) -> ModelSpec:
        return self.manifest.spec

    @property
    def first_step(self) -> int:
        """The steps that are done when it begins."""
        return self.manifest.first_step

    @property
    def last_step(self) -> int:
        return self.first_step + self.steps

    @property
    def eval_every(self) -> int:
        steps = self.config.train.eval_every
        return self.loader.planner.steps_per_epoch if steps == "epoch" else steps

    def row_flops(self, bucket: Bucket) -> int:
        """The FLOPs of training on one row. A frozen backbone has only its forward pass, a third of them."""
        flops = train_flops(self.spec, bucket.length, bucket.targets)
        return flops // 3 if self.config.model.freeze_backbone else flops


def plan_phase(inputs: RunInputs, previous: PhasePlan | None, workers: Workers = EVERY_CORE) -> PhasePlan:
    """The token stores that are missing are written on the way, by `workers`."""
    config = inputs.config
    spec = with_context(previous.spec, config) if previous else model_spec(inputs)
    dataset: Dataset | LabelledDataset
    if config.objective.is_fine_tuning:
        dataset = prepare_labelled_dataset(inputs)
        spec = replace(spec, head=dataset.train.head)
    else:
        dataset = prepare_dataset(Stores(inputs, workers))
    loader = make_loader(inputs, dataset.train)
    first_step = previous.last_step if previous else 0
    steps = steps_without_data(config) or _count_steps_of_epochs(config, loader.planner)
    config, lr_extensions = _plan_learning_rate(inputs, first_step, steps)

    manifest = Manifest(
        versions=inputs.versions,
        config=config,
        fingerprints=inputs.fingerprints,
        spec=spec,
        buckets=loader.planner.buckets,
        lr_extensions=lr_extensions,
        revisions=inputs.revisions,
        first_step=first_step,
    )
    return PhasePlan(inputs, dataset, loader, steps, manifest, _schedule_origin(config.optimizer, previous))


def model_spec(inputs: RunInputs) -> ModelSpec:
    """Of a run's first phase."""
    return with_block(_stored_or_new_spec(inputs), inputs.config)


def _stored_or_new_spec(inputs: RunInputs) -> ModelSpec:
    config = inputs.config
    if inputs.resumed:
        return inputs.resumed.spec
    if inputs.parent:
        return with_context(inputs.parent.manifest.at_step(inputs.parent.step).spec, config)
    init_from = inputs.pretrained.spec if inputs.pretrained else None
    spec = new_model_spec(config.model, init_from, inputs.tokenizer, config.batch.max_length)
    return with_first_context(spec, config)


def _plan_learning_rate(inputs: RunInputs, first_step: int, steps: int) -> tuple[Config, tuple[range, ...]]:
    """The config with its schedule's lengths, and the extensions. Only a checkpoint ties a phase to its schedule."""
    earlier = inputs.resumed
    done = steps_done(inputs)
    if inputs.parent and not earlier:
        earlier = _same_phase_of_parent(inputs.parent, inputs.config, first_step)
        done = inputs.parent.step
    if earlier and done > first_step:
        config = resolve_lr_schedule(inputs.config, steps, earlier.config.optimizer)
        return config, plan_extensions(config.optimizer, steps, done - first_step, earlier.lr_extensions)
    config = resolve_lr_schedule(inputs.config, steps, earlier=None)
    return config, plan_extensions(config.optimizer, steps)


def _schedule_origin(settings: OptimizerConfig, previous: PhasePlan | None) -> ScheduleOrigin:
    """The phase's own start. But rsqrt takes its pace from its warm-up, so without one it counts the earlier steps."""
    first_step = previous.last_step if previous else 0
    if not previous or settings.schedule != "rsqrt" or settings.warmup_steps:
        return ScheduleOrigin(first_step, settings.warmup_steps or 0)
    if previous.config.optimizer.schedule == "rsqrt":
        return previous.schedule_origin
    return ScheduleOrigin(first_step=0, warmup_steps=first_step)


def _same_phase_of_parent(parent: Parent, config: Config, first_step: int) -> Manifest | None:
    """If the parent's phase has the same steps, the branch keeps its schedule, which may have been extended."""
    phase = parent.manifest.at_step(parent.step)
    keys = ("steps", "epochs", "tokens")
    has_same_length = all(getattr(phase.config.train, key) == getattr(config.train, key) for key in keys)
    return phase if has_same_length and phase.first_step == first_step else None


def _count_steps_of_epochs(config: Config, planner: BatchPlanner) -> int:
    assert config.train.epochs, "the config is resolved"
    full_batches = max(planner.count_steps(as_fraction(config.train.epochs)), 1)
    return steps_for_tokens(config.batch, full_batches * config.batch.tokens, "train.epochs")
