"""A model, its optimizer and a mesh, put together into programs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from mlm_tpu import console
from mlm_tpu.batching.loader import Loader
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.config.schema import Config
from mlm_tpu.distributed import cluster, memory
from mlm_tpu.distributed.mesh import Placement, require_divisible
from mlm_tpu.errors import UserError
from mlm_tpu.models.costs import least_activations
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.training.compiling import Fitter
from mlm_tpu.training.compute import compute_for, require_kernel_lengths
from mlm_tpu.training.evaluation import Evaluation
from mlm_tpu.training.optimizer import Optimizer
from mlm_tpu.training.pmap import pmapped
from mlm_tpu.training.programs import Programs
from mlm_tpu.training.step import Learner, State


class Setup:
    def __init__(self, spec: ModelSpec, config: Config, devices: Sequence[Any], limit: int | None = None) -> None:
        """`limit` is the memory of each device, for devices that are only described."""
        require_divisible(spec, config.mesh)
        self.config, self.placement = config, Placement(devices, config.mesh)
        self.limit = limit or min(cluster.gather(memory.device_limit))  # One figure, so that all hosts compile alike.
        self.network = Network(spec, compute_for(spec, config, self.placement))
        model, optimizer, shards = config.model, Optimizer(config.optimizer), self.placement.row_shards
        self.learner = Learner(self.network, optimizer, model.dropout, model.attention_rate, config.seed, shards)
        self.weight_shapes: Weights = self.placement.shaped(self.network.shapes, self.network.shapes)

    @cached_property
    def state_shapes(self) -> State:
        return self.placement.shaped(jax.eval_shape(self.learner.initial_state), self.network.shapes)

    def initial_state(self, loaded: Weights | None) -> State:
        """Made in place on the devices, so that none ever holds the whole."""
        if (needed := memory.bytes_per_device(self.state_shapes)) > self.limit:
            raise UserError(memory.shortage(needed, self.limit))
        with console.progress_bar("Setting up the weights"):
            make = jax.jit(self.learner.initial_state, out_shardings=self._state_shardings, donate_argnums=0)
            return make(self.placement.put_weights(loaded) if loaded else None)

    def train_fitter(self) -> Fitter:
        step: Any
        if self.config.mesh.pmap:
            step = pmapped(self.learner, self.placement)
        else:
            outputs = self._state_shardings, self.placement.replicated
            step = jax.jit(self.learner.train_step, out_shardings=outputs, donate_argnums=0)
        accumulate = self.config.batch.accumulate
        return Fitter(step, self.state_shapes, self.placement, self.limit, accumulate, self._least_row_bytes)

    def train_programs(self, loader: Loader) -> Programs:
        return self._programs(self.train_fitter(), loader, "the train step")

    def evaluation(self, split: str, loader: Loader, sources: list[str]) -> Evaluation:
        step = jax.jit(self.learner.evaluation_step, out_shardings=self.placement.replicated)
        # The optimizer's state stays on the devices meanwhile.
        limit = self.limit - memory.bytes_per_device(self.state_shapes.moments)
        fitter = Fitter(step, self.weight_shapes, self.placement, limit, self.config.batch.accumulate)
        return Evaluation(split, self._programs(fitter, loader, f"the {split} step").that_fit(), sources)

    def _programs(self, fitter: Fitter, loader: Loader, title: str) -> Programs:
        require_kernel_lengths(self.config.model, [bucket.length for bucket in loader.schedule.batches_by_bucket])
        return Programs(fitter, loader, title)

    def _least_row_bytes(self, bucket: Bucket) -> int:
        compute = self.network.compute
        values = least_activations(self.network.spec, bucket.length, bucket.targets, compute.remat)
        return values * jnp.dtype(compute.dtype).itemsize // self.config.mesh.tensor

    @property
    def _state_shardings(self) -> State:
        return jax.tree.map(lambda shape: shape.sharding, self.state_shapes)
