"""What `train` refuses before it compiles anything. `plan` makes the same checks, and `launch` those without data."""

import re

import numpy as np

from mlm_tpu.commands.stages.loaders import make_loader
from mlm_tpu.commands.stages.own_code import check_block, check_extra_loss
from mlm_tpu.commands.stages.phase_plan import PhasePlan
from mlm_tpu.commands.stages.run_plan import RunPlan
from mlm_tpu.commands.stages.scoring import choose_best_metric, metrics_of
from mlm_tpu.commands.stages.task import require_targets
from mlm_tpu.commands.stages.weights import check_initial_weights
from mlm_tpu.config.phases import phases_of
from mlm_tpu.config.resolving import resolve
from mlm_tpu.config.schema import Config, TrainConfig
from mlm_tpu.config.validation import require_training_data
from mlm_tpu.distributed.mesh import require_whole_mesh
from mlm_tpu.distributed.sharding import require_divisible
from mlm_tpu.errors import UserError, in_phase
from mlm_tpu.hf.converting import require_exportable
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.models.network import Network
from mlm_tpu.tpu.chips import Slice
from mlm_tpu.training.compute_choices import require_kernel, require_kernel_lengths

_URL_SYNTAX = re.compile(r"[#?|]|%(?![0-9A-Fa-f]{2})")


def check_config(config: Config, devices: int) -> None:
    """The checks that read no file, so they come before hours of tokenizing."""
    require_training_data(config)
    require_whole_mesh(config.mesh, devices)
    _require_checkpoints_can_be_named(config.output_dir)
    for phase in phases_of(config):
        with in_phase(phase.name):
            _check_phase_config(phase.config)


def _check_phase_config(config: Config) -> None:
    require_training_data(config)
    if not (config.data.validation or config.data.holdout or config.objective.is_fine_tuning):
        _refuse_what_needs_validation(config.train)
    if config.batch.packing != "none":  # There, the data decides which lengths are used.
        require_kernel_lengths(config.model.attention, [config.batch.max_length])
    if not config.model.init_from:
        check_model(resolve(config, loaded_model=None))


def _refuse_what_needs_validation(settings: TrainConfig) -> None:
    for key in ("early_stopping_patience", "best_metric"):
        if getattr(settings, key):
            raise UserError(f"train.{key} needs validation.\nSet data.validation or data.holdout.")


def _require_checkpoints_can_be_named(output_dir: str) -> None:
    """Orbax gives TensorStore a path in a bucket as a URL, without escaping it."""
    character = _URL_SYNTAX.search(output_dir)
    if output_dir.startswith("gs://") and character:
        raise UserError(
            f"output_dir has a {character[0]}, with which no checkpoint can be saved in a bucket.\nChoose another name."
        )


def check_config_on_slice(config: Config, tpu_slice: Slice) -> None:
    if config.train.platform not in ("auto", "tpu"):
        raise UserError(f"train.platform is {config.train.platform}, but {tpu_slice} is a TPU.\nRemove train.platform.")
    check_config(config, tpu_slice.devices)


def check_plan(plan: RunPlan, *, may_use_devices: bool = True) -> None:
    """The checks that need the data, or `model.init_from`."""
    for phase in plan.phases:
        with in_phase(phase.inputs.phase_name):
            _check_phase(phase)
    if may_use_devices and not plan.inputs.resumed:
        check_block(plan.phases[0].spec, plan.inputs.config)


def _check_phase(plan: PhasePlan) -> None:
    config = plan.config
    check_model(config)
    require_exportable(Network(plan.spec))
    check_initial_weights(plan.inputs, plan.spec)
    check_extra_loss(objective_for(plan.spec, config.objective), plan.spec, plan.loader)
    choose_best_metric(metrics_of(objective_for(plan.spec), plan.dataset.train), config.train.best_metric)
    if "validation" not in plan.dataset.splits:
        _refuse_what_needs_validation(config.train)
    if not plan.inputs.resumed:
        require_targets(config.objective, plan.loader)
    if config.model.attention == "splash":
        for split in plan.dataset.splits.values():
            loader = plan.loader if split is plan.dataset.train else make_loader(plan.inputs, split)
            require_kernel_lengths("splash", [bucket.length for bucket in loader.planner.batches_by_bucket])
    if config.objective.collate and not plan.inputs.resumed:  # A hook is checked as it runs.
        plan.loader.batch(0, np.arange(1))


def check_model(resolved: Config) -> None:
    require_divisible(resolved.model, resolved.mesh)
    require_kernel(resolved.model)
