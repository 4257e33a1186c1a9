"""A stack of layers under `scan`, so that compile time does not grow with depth."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.kernels import splash
from mlm_tpu.models.layers import Parts

_policies = jax.checkpoint_policies
# What a layer keeps for the backward pass, besides its input. The rest is worked out again.
_KEPT = {
    "matmuls": _policies.save_from_both_policies(
        _policies.dots_with_no_batch_dims_saveable, _policies.save_only_these_names(splash.RESULT)
    ),
    "full": _policies.nothing_saveable,
}


@dataclass(frozen=True)
class Layout:
    """`prefix` single layers, then a group of `period` layers again and again, then those that are left over."""

    layers: int
    prefix: int = 0
    period: int = 1

    @property
    def repeats(self) -> int:
        return (self.layers - self.prefix) // self.period

    @property
    def suffix_start(self) -> int:
        return self.prefix + self.repeats * self.period

    def places(self) -> Iterator[tuple[str, int | None]]:
        """For each layer in turn: its name in the stack, and its index along the stacked axis if it has one."""
        yield from ((f"prefix.{index}", None) for index in range(self.prefix))
        yield from ((f"group.{index}", repeat) for repeat in range(self.repeats) for index in range(self.period))
        yield from ((f"suffix.{index}", None) for index in range(self.layers - self.suffix_start))


def is_stacked(name: str) -> bool:
    """Whether this weight's first axis counts layers."""
    return ".group." in name


class Stack(nnx.Module):
    def __init__(self, parts: Parts, layout: Layout, make: Callable[[Parts, int], nnx.Module]) -> None:
        def make_group(key: jax.Array) -> nnx.List:
            own = parts.with_key(key)
            return nnx.List([make(own, layout.prefix + index) for index in range(layout.period)])

        self.layout, self.compute = layout, parts.compute
        self.prefix = nnx.List([make(parts, number) for number in range(layout.prefix)])
        keys = jax.random.split(parts.rngs.params(), layout.repeats)
        self.group = nnx.vmap(make_group)(keys) if layout.repeats else None
        self.suffix = nnx.List([make(parts, number) for number in range(layout.suffix_start, layout.layers)])

    def __call__(self, x: jax.Array, dropout: Dropout, *context: Any) -> jax.Array:
        """Every layer is called as `layer(x, dropout, *context)`."""
        dropout_of, pin, remat = dropout.by_layer(), self.compute.pin_rows or (lambda x: x), self.compute.remat

        def run_one(layer: Any, x: jax.Array, number: int | jax.Array) -> jax.Array:
            return pin(layer(x, dropout_of(number), *context))

        def run(layers: nnx.List, x: jax.Array, first: int | jax.Array, *, in_a_loop: bool = False) -> jax.Array:
            step = (
                run_one if remat == "none" else jax.checkpoint(run_one, policy=_KEPT[remat], prevent_cse=not in_a_loop)
            )
            for index, layer in enumerate(layers):
                x = step(layer, x, first + index)
            return x

        x = run(self.prefix, pin(x), 0)
        if self.group is not None:
            firsts = self.layout.prefix + self.layout.period * jnp.arange(self.layout.repeats)
            if self.compute.scan and self.layout.repeats > 1:
                x, _ = jax.lax.scan(
                    lambda x, one: (run(one[0], x, one[1], in_a_loop=True), None), x, (self.group, firsts)
                )
            else:
                for group, first in zip(_unstacked(self.group), firsts, strict=True):
                    x = run(group, x, first)
        return run(self.suffix, x, self.layout.suffix_start)


def _unstacked(group: nnx.List) -> list[nnx.List]:
    leaves, structure = jax.tree.flatten(group)
    return [jax.tree.unflatten(structure, one) for one in zip(*map(jnp.unstack, leaves), strict=True)]
