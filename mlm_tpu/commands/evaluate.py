"""`evaluate`: a run's checkpoint, or `model.init_from`, on a whole split and on `evaluations`."""

from dataclasses import replace
from typing import Any

import jax

from mlm_tpu import console
from mlm_tpu.batching.loader import Loader
from mlm_tpu.commands.stages import hosts
from mlm_tpu.commands.stages.context import with_context
from mlm_tpu.commands.stages.dataset import MissingSplit, Split
from mlm_tpu.commands.stages.evaluations import EvaluationRunner, EvaluationScores, load_evaluations_together
from mlm_tpu.commands.stages.inputs import RunInputs, read_inputs
from mlm_tpu.commands.stages.labelled_dataset import LabelledSplit, earlier_head
from mlm_tpu.commands.stages.loaders import load_split
from mlm_tpu.commands.stages.phase_inputs import read_phases
from mlm_tpu.commands.stages.phase_plan import model_spec
from mlm_tpu.commands.stages.scoring import compile_scorer
from mlm_tpu.commands.stages.tokenizer import tokenizer_changes
from mlm_tpu.commands.stages.weights import load_initial_weights
from mlm_tpu.config.schema import Config, TrainConfig
from mlm_tpu.config.validation import require_training_data
from mlm_tpu.distributed import cluster, devices, faults, memory
from mlm_tpu.distributed.mesh import Placement, create_mesh
from mlm_tpu.distributed.sharding import require_divisible, shard_weights
from mlm_tpu.errors import UserError
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.resume import model_changes
from mlm_tpu.training.checkpoints import Checkpoints
from mlm_tpu.training.trainer import build_trainer

_SHORTEST_BATCH = {"batch.max_length": 4, "batch.buckets": "auto"}


@faults.explained()
def evaluate(config: Config, split_name: str) -> dict[str, Any]:
    hosts.start(config)
    folder = RunFolder(config.output_dir)
    checkpoints = Checkpoints(folder.checkpoints)
    step = cluster.on_leader(lambda: _step_to_score(checkpoints, config.train))
    if not step and not config.model.init_from:
        raise UserError(f"{folder.path} holds no checkpoint to evaluate.\nTrain first, or set model.init_from.")
    if not step and config.data.train is None:  # No batch is made, so its length need not suit the model.
        config = config.replace(_SHORTEST_BATCH)

    inputs = _inputs_at(step, read_inputs(config, folder.read_manifest() if step else None))
    config = inputs.config
    _require_same_model(inputs)
    devices.enable_compilation_cache(inputs.sources.cache.programs)
    spec = with_context(model_spec(inputs), config)
    if inputs.pretrained and not step and spec.block != inputs.pretrained.spec.block:
        raise UserError(
            f"{folder.path} holds no checkpoint, and model.init_from was not trained with this model.block.\n"
            "Train first, or remove model.block."
        )
    split, loader = _load_split_if_any(inputs, split_name)
    if not split and not step:
        return {"step": step, "evaluations": _evaluate_as_loaded(inputs, spec)}
    if isinstance(split, LabelledSplit):
        spec = replace(spec, head=split.head)
        _warn_of_other_inputs(inputs, split)
    evaluations = load_evaluations_together(config.evaluations, spec, inputs.tokenizer)

    objective = objective_for(spec, config.objective)
    trainer = build_trainer(spec, objective, config, jax.devices(), memory.cluster_limit())
    if step:
        weights = checkpoints.weights(step, trainer.state_shapes.weights)
    else:
        loaded = load_initial_weights(inputs, spec)
        if loaded.keys() != trainer.network.shapes.keys():
            raise UserError(
                f"{folder.path} holds no checkpoint, and model.init_from has no trained head for these labels.\n"
                "Train first."
            )
        weights = shard_weights(trainer.placement.mesh, loaded)

    results: dict[str, Any] = {"step": step}
    if split and loader:
        scorer = compile_scorer(trainer, split, loader, inputs.tokenizer)
        results = {"split": split.name, "step": step, **scorer(weights).scores}
    if evaluations:
        runner = EvaluationRunner(evaluations, spec, trainer.placement, inputs.tokenizer)
        results["evaluations"] = runner.scores(step, weights)
    return results


def _inputs_at(step: int, first: RunInputs) -> RunInputs:
    """Those of the step's phase, or of the config's last if it has fewer. `model.init_from` gets the last too."""
    if first.config.data.train is None:
        return replace(first, resumed=first.resumed and first.resumed.at_step(step))
    if not first.resumed:
        return replace(read_phases(first).own[-1], pretrained=first.pretrained)
    begun = first.resumed.begun_by(step)
    return replace(read_phases(first).own[: len(begun)][-1], resumed=begun[-1])


def _step_to_score(checkpoints: Checkpoints, settings: TrainConfig) -> int:
    """The latest, or under train.best_metric the best, as it is exported. 0 without a checkpoint."""
    latest = max(checkpoints.steps(), default=0)
    return checkpoints.progress(latest).step_to_export(settings) if latest and settings.best_metric else latest


def _evaluate_as_loaded(inputs: RunInputs, spec: ModelSpec) -> EvaluationScores:
    """`model.init_from` under the head that it has, or under none."""
    assert inputs.pretrained, "there is no checkpoint"
    settings = inputs.config
    spec = replace(spec, head=inputs.pretrained.spec.head)
    evaluations = load_evaluations_together(settings.evaluations, spec, inputs.tokenizer)
    require_divisible(spec, settings.mesh)
    placement = Placement(create_mesh(jax.devices(), settings.mesh))
    weights = shard_weights(placement.mesh, load_initial_weights(inputs, spec))
    return EvaluationRunner(evaluations, spec, placement, inputs.tokenizer).scores(0, weights)


def _load_split_if_any(inputs: RunInputs, name: str) -> tuple[Split | LabelledSplit, Loader] | tuple[None, None]:
    """With `evaluations` there need be no validation split. A test split has been asked for, so it must be there."""
    config = inputs.config
    if name != "validation" or not config.evaluations:
        require_training_data(config)
        return load_split(inputs, name)
    if config.data.train is None:
        if config.data.validation:
            console.warn("data.validation is not scored, since that needs data.train too.")
        return None, None
    try:
        return load_split(inputs, name)
    except MissingSplit:
        return None, None


def _warn_of_other_inputs(inputs: RunInputs, split: LabelledSplit) -> None:
    has_pairs = split.rows[0].pair is not None
    if earlier_head(inputs, split.head.task).takes_pairs not in (None, has_pairs):
        trained_on, scored_on = ("single texts", "pairs") if has_pairs else ("pairs", "single texts")
        console.warn(f"The model was fine-tuned on {trained_on}, and is scored on {scored_on}. Check data.pair.")


def _require_same_model(inputs: RunInputs) -> None:
    """Other data, masks or batch sizes are fair questions to put to a checkpoint. Another model is a mistake."""
    resumed = inputs.resumed
    if not resumed:
        return
    changes = model_changes(resumed, inputs.config)
    changes = changes or tokenizer_changes(resumed, inputs.tokenizer, inputs.config, inputs.sources)
    if changes:
        folder = inputs.folder.path
        raise UserError(f"output_dir {folder} holds another model: {changes[0]}.\nChoose another output_dir.")
