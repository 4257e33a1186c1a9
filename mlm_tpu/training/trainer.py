"""A network, its optimizer and a mesh, and the states and compiled steps that are made from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from mlm_tpu import console
from mlm_tpu.batching.loader import Loader
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.config.schema import Config
from mlm_tpu.distributed import memory
from mlm_tpu.distributed.mesh import Placement, create_mesh
from mlm_tpu.distributed.sharding import require_divisible, shard_weights, with_shardings
from mlm_tpu.errors import UserError
from mlm_tpu.models.costs import min_activations
from mlm_tpu.models.dropout import DropoutRates
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.objective import Objective
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.training.compiling import CompiledStep, Program, StepCompiler
from mlm_tpu.training.compute_choices import choose_compute, require_kernel_lengths
from mlm_tpu.training.evaluation import Evaluator, loaders_by_source
from mlm_tpu.training.layer_norms import layer_norms
from mlm_tpu.training.optimizer import Optimizer, make_optimizer
from mlm_tpu.training.pmap import PMAP_AXIS, pmap_train_step
from mlm_tpu.training.state import TrainState
from mlm_tpu.training.step import (
    CountFn,
    GradientFn,
    TrainStep,
    initial_state,
    make_count_fn,
    make_eval_step,
    make_gradient_fn,
    make_train_step,
)


@dataclass(frozen=True)
class Trainer:
    network: Network
    optimizer: Optimizer
    placement: Placement
    state_shapes: TrainState  # with their shardings
    memory_limit: int  # of each device
    seed: int
    dropout_rates: DropoutRates
    attention: str
    accumulate: int | str
    pmap: bool
    first_step: int  # from which the learning-rate schedule counts
    logs_layer_norms: bool


def build_trainer(
    spec: ModelSpec,
    objective: Objective,
    config: Config,
    devices: Sequence[Any],
    memory_limit: int,
    lr_extensions: Sequence[range] = (),
    first_step: int = 0,
) -> Trainer:
    """Nothing is put on the devices yet, so they may be ones that are only described."""
    require_divisible(spec, config.mesh)
    placement = Placement(create_mesh(devices, config.mesh))
    network = Network(spec, choose_compute(config.model, config.train.precision, placement), objective)
    optimizer = make_optimizer(config, network, lr_extensions)
    state_shapes = jax.eval_shape(partial(initial_state, network, optimizer, config.seed))
    return Trainer(
        network=network,
        optimizer=optimizer,
        placement=placement,
        state_shapes=with_shardings(placement.mesh, state_shapes, network.shapes),
        memory_limit=memory_limit,
        seed=config.seed,
        dropout_rates=DropoutRates(config.model.dropout, config.model.attention_dropout_rate),
        attention=config.model.attention,
        accumulate=config.batch.accumulate,
        pmap=config.mesh.pmap,
        first_step=first_step,
        logs_layer_norms=config.train.log_layer_norms,
    )


def require_state_fits(trainer: Trainer) -> None:
    needed = memory.bytes_per_device(trainer.state_shapes)
    if needed > trainer.memory_limit:
        raise UserError(memory.describe_shortage(needed, trainer.memory_limit))


def create_state(trainer: Trainer, loaded_weights: Weights | None = None) -> TrainState:
    """The state of step 0. It is made in shards on the devices, so that none ever holds the whole."""
    with console.progress_bar("Setting up the weights"):
        create = partial(initial_state, trainer.network, trainer.optimizer, trainer.seed)
        weights = shard_weights(trainer.placement.mesh, loaded_weights) if loaded_weights else None
        return jax.jit(create, out_shardings=_state_shardings(trainer), donate_argnums=0)(weights)


def train_step_compiler(trainer: Trainer) -> StepCompiler:
    network = trainer.network
    placement = trainer.placement
    frozen = trainer.optimizer.frozen
    norms_fn = partial(layer_norms, network.spec) if trainer.logs_layer_norms else None

    def make_step(gradient_fn: GradientFn, count_fn: CountFn) -> TrainStep:
        return make_train_step(gradient_fn, count_fn, trainer.optimizer, trainer.seed, trainer.first_step, norms_fn)

    if trainer.pmap:
        gradient_fn = make_gradient_fn(network, trainer.dropout_rates, frozen=frozen, pmap_axis=PMAP_AXIS)
        count_fn = make_count_fn(network.objective, PMAP_AXIS)
        step = pmap_train_step(make_step(gradient_fn, count_fn), placement)
    else:
        gradient_fn = make_gradient_fn(network, trainer.dropout_rates, frozen=frozen, row_shards=placement.row_shards)
        step = jax.jit(
            make_step(gradient_fn, make_count_fn(network.objective)),
            out_shardings=(_state_shardings(trainer), placement.replicated),
            donate_argnums=0,
        )

    def min_row_bytes(bucket: Bucket) -> int:
        if frozen:  # A frozen backbone saves nothing for the backward pass.
            return 0
        values = min_activations(network.spec, bucket.length, bucket.targets, network.compute.remat)
        return values * jnp.dtype(network.compute.dtype).itemsize // placement.mesh.shape["tensor"]

    return StepCompiler(step, trainer.state_shapes, placement, trainer.memory_limit, trainer.accumulate, min_row_bytes)


def compile_train_step(trainer: Trainer, loader: Loader, levels: Sequence[Sequence[Bucket]] = ()) -> CompiledStep:
    """For the buckets of each level of a ramp, or else for the loader's.

    Its programs need not fit the memory: `plan` reports those that do not.
    """
    _require_kernel_lengths(trainer, loader)
    compiler = train_step_compiler(trainer)
    programs: dict[Bucket, Program] = {}
    for buckets in levels or [list(loader.planner.batches_by_bucket)]:
        programs |= compiler.compile_buckets(loader, "the train step", buckets).programs
    return CompiledStep(programs, trainer.memory_limit)


def compile_evaluator(trainer: Trainer, split: str, loader: Loader, source_names: list[str]) -> Evaluator:
    _require_kernel_lengths(trainer, loader)
    placement = trainer.placement
    eval_step = jax.jit(make_eval_step(trainer.network, placement.row_shards), out_shardings=placement.replicated)
    # The optimizer's state stays on the devices meanwhile.
    memory_limit = trainer.memory_limit - memory.bytes_per_device(trainer.state_shapes.opt_state)
    compiler = StepCompiler(eval_step, trainer.state_shapes.weights, placement, memory_limit, trainer.accumulate)
    step = compiler.compile_buckets(loader, f"the {split} step")
    step.require_fit()
    return Evaluator(
        split=split,
        loaders=loaders_by_source(loader, source_names),
        has_several_sources=len(source_names) > 1,
        step=step,
        objective=trainer.network.objective,
        placement=placement,
    )


def _require_kernel_lengths(trainer: Trainer, loader: Loader) -> None:
    require_kernel_lengths(trainer.attention, [bucket.length for bucket in loader.planner.batches_by_bucket])


def _state_shardings(trainer: Trainer) -> TrainState:
    return jax.tree.map(lambda shape: shape.sharding, trainer.state_shapes)
