"""Pallas's splash kernel for TPUs, which never writes the attention scores to memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax

TILE = 128
RESULT = "attended"  # the name under which rematerialisation keeps the kernel's output
_LARGEST_BLOCK = 512


@dataclass(frozen=True)
class Splash:
    """The kernel takes neither a bias nor dropout, and the compiler cannot divide it among devices."""

    shortest: int = TILE
    interpret: bool = False
    per_device: Callable[[Callable[..., jax.Array]], Callable[..., jax.Array]] | None = None

    def takes(self, length: int) -> bool:
        return length >= self.shortest and length % TILE == 0

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array, reach: int | None
    ) -> jax.Array:
        """Each [rows, heads, length, head_dim], and segments [rows, length]."""
        attend = partial(self._attend, reach=reach)
        return (self.per_device(attend) if self.per_device else attend)(query, key, value, segments)

    def _attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array, *, reach: int | None
    ) -> jax.Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        _, heads, length, _ = query.shape
        square = length, length
        mask = splash.FullMask(square) if reach is None else splash.LocalMask(square, (reach, reach), offset=0)
        # Blocks outside a local window are skipped, so smaller ones pay there.
        largest = _LARGEST_BLOCK if reach is None else _LARGEST_BLOCK // 2
        block = next(size for size in range(largest, 0, -TILE) if length % size == 0)
        sizes = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv"), block)
        # The fused backward pass writes the queries' gradient once for each block of keys.
        is_fused = length <= 2 * block
        if not is_fused:
            sizes |= {"block_q_dq": block, "block_kv_dq": block}
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=splash.BlockSizes(**sizes, use_fused_bwd_kernel=is_fused),  # type: ignore[arg-type]
            residual_checkpoint_name=RESULT,
            interpret=self.interpret,
        )
        return jax.vmap(kernel)(query, key, value, splash.SegmentIds(segments, segments))
