"""A stack of blocks under `scan`, so that compile time does not grow with depth, with rematerialisation."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from mlm_tpu.models.blocks import BlockInputs, PostNormBlock, PreNormBlock, input_is_normed
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.kernels import splash
from mlm_tpu.models.layers import LayerFactory
from mlm_tpu.models.own_block import OwnBlocks
from mlm_tpu.models.spec import ModelSpec

_Blocks = Iterable[nnx.Module]
_LAYER_WEIGHT = re.compile(r"(.*?layers)\.((?:prefix|group|suffix)\.\d+)\.(.+)")

# What a block saves for the backward pass, besides its input. The rest is recomputed.
_REMAT_POLICIES = {
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(splash.OUTPUT_NAME),
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class LayerLocation(NamedTuple):
    name: str  # in the stack, such as "group.1"
    repeat: int | None  # the index into its stacked weights, in a group


@dataclass(frozen=True)
class StackLayout:
    """`prefix` single layers, then a group of `period` layers again and again, then a suffix of those left over."""

    layers: int
    prefix: int = 0
    period: int = 1

    @property
    def repeats(self) -> int:
        return (self.layers - self.prefix) // self.period

    @property
    def suffix_start(self) -> int:
        return self.prefix + self.repeats * self.period

    def locations(self) -> Iterator[LayerLocation]:
        """Where each layer's weights are, from the first layer to the last."""
        for index in range(self.prefix):
            yield LayerLocation(f"prefix.{index}", None)
        for repeat in range(self.repeats):
            for index in range(self.period):
                yield LayerLocation(f"group.{index}", repeat)
        for index in range(self.layers - self.suffix_start):
            yield LayerLocation(f"suffix.{index}", None)


def encoder_layout(spec: ModelSpec) -> StackLayout:
    """Layers share a group only if they are alike. A first pre-norm layer after an embedding norm lacks a norm."""
    first_layer_differs = input_is_normed(spec, layer=0)
    period = spec.global_every if spec.traits.local_attention else 1
    return StackLayout(spec.layers, prefix=int(first_layer_differs), period=period)


def decoder_layout(spec: ModelSpec) -> StackLayout:
    return StackLayout(spec.decoder_layers)


def is_stacked(name: str) -> bool:
    """Whether this weight's first axis counts layers."""
    return ".group." in name


class LayerWeight(NamedTuple):
    """The parts of a name such as "encoder.layers.group.0.attention.query.kernel"."""

    stack: str  # "encoder.layers"
    location: str  # "group.0", the name of a `LayerLocation`
    name_in_block: str  # "attention.query.kernel"


def parse_layer_weight(name: str) -> LayerWeight | None:
    """None for a weight outside the stacks."""
    match = _LAYER_WEIGHT.fullmatch(name)
    return LayerWeight(*match.groups()) if match else None


def _call_block(block: Any, x: jax.Array, inputs: BlockInputs, dropout: Dropout, layer: int | jax.Array) -> jax.Array:
    return block(x, inputs, dropout)


class Stack(nnx.Module):
    def __init__(
        self,
        factory: LayerFactory,
        layout: StackLayout,
        make_block: Callable[[LayerFactory, int], nnx.Module],
        call_block: Callable[..., jax.Array] = _call_block,
    ) -> None:
        def make_group(key: jax.Array) -> nnx.List:
            group_factory = factory.with_key(key)
            return nnx.List([make_block(group_factory, layout.prefix + index) for index in range(layout.period)])

        self.layout = layout
        self.compute = factory.compute
        self.call_block = call_block
        self.prefix = nnx.List([make_block(factory, layer) for layer in range(layout.prefix)])
        group_keys = jax.random.split(factory.rngs.params(), layout.repeats)
        self.group = nnx.vmap(make_group)(group_keys) if layout.repeats else None
        self.suffix = nnx.List([make_block(factory, layer) for layer in range(layout.suffix_start, layout.layers)])

    def __call__(self, x: jax.Array, inputs: BlockInputs, dropout: Dropout, depth: int | None = None) -> jax.Array:
        """[rows, length, width] -> the same, through the first `depth` layers or all of them."""
        compute = self.compute
        layout, prefix, group, suffix = self._first_layers(depth)
        layer_dropout = dropout.per_layer()

        def run_block(block: Any, x: jax.Array, layer: int | jax.Array) -> jax.Array:
            return compute.shard_activations(self.call_block(block, x, inputs, layer_dropout(layer), layer))

        def run_blocks(blocks: _Blocks, x: jax.Array, first_layer: int | jax.Array, *, in_scan: bool) -> jax.Array:
            run = run_block
            if compute.remat != "none":
                run = jax.checkpoint(run_block, policy=_REMAT_POLICIES[compute.remat], prevent_cse=not in_scan)
            for index, block in enumerate(blocks):
                x = run(block, x, first_layer + index)
            return x

        def scan_body(x: jax.Array, repeat: tuple[nnx.List, jax.Array]) -> tuple[jax.Array, None]:
            blocks, first_layer = repeat
            return run_blocks(blocks, x, first_layer, in_scan=True), None

        x = run_blocks(prefix, compute.shard_activations(x), 0, in_scan=False)
        if group is not None:
            first_layers = layout.prefix + layout.period * jnp.arange(layout.repeats)
            if compute.scan and layout.repeats > 1:
                x, _ = jax.lax.scan(scan_body, x, (group, first_layers))
            else:
                for blocks, first_layer in zip(unstack(group), first_layers, strict=True):
                    x = run_blocks(blocks, x, first_layer, in_scan=False)
        return run_blocks(suffix, x, layout.suffix_start, in_scan=False)

    def _first_layers(self, depth: int | None) -> tuple[StackLayout, _Blocks, nnx.List | None, _Blocks]:
        """The layout, prefix, group and suffix of a stack that ends after `depth` layers."""
        if depth is None or depth == self.layout.layers:
            return self.layout, self.prefix, self.group, self.suffix
        assert 0 <= depth < self.layout.layers
        layout = replace(self.layout, layers=depth, prefix=min(self.layout.prefix, depth))
        repeats = layout.repeats
        group = jax.tree.map(lambda stacked: stacked[:repeats], self.group) if repeats else None
        ends_in_group = repeats < self.layout.repeats
        rest = jax.tree.map(lambda stacked: stacked[repeats], self.group) if ends_in_group else self.suffix
        return layout, self.prefix[: layout.prefix], group, rest[: depth - layout.suffix_start]


def encoder_stack(factory: LayerFactory) -> Stack:
    """Of the user's own block, or else of the architecture's."""
    spec = factory.spec
    if spec.block:
        own = OwnBlocks(spec.block)
        return Stack(factory, encoder_layout(spec), own.make, own.call)
    return Stack(factory, encoder_layout(spec), PreNormBlock if spec.traits.norm_placement == "pre" else PostNormBlock)


def decoder_stack(factory: LayerFactory) -> Stack:
    return Stack(factory, decoder_layout(factory.spec), partial(PreNormBlock, cross_attention=True))


def unstack(group: nnx.List) -> list[nnx.List]:
    """The group's blocks for each repeat."""
    leaves, structure = jax.tree.flatten(group)
    leaves_by_repeat = zip(*map(jnp.unstack, leaves), strict=True)
    return [jax.tree.unflatten(structure, repeat_leaves) for repeat_leaves in leaves_by_repeat]
