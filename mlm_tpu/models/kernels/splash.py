"""Pallas's splash attention for TPUs, a flash attention kernel: it never writes the scores to memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax

TILE = 128
OUTPUT_NAME = "attended"  # the name under which rematerialisation saves the kernel's output
_MAX_BLOCK = 512

AttendFn = Callable[..., jax.Array]


@dataclass(frozen=True)
class Splash:
    """The kernel takes neither a bias nor dropout, and the compiler cannot shard it: `per_device` has to."""

    min_length: int = TILE
    interpret: bool = False
    per_device: Callable[[AttendFn], AttendFn] = lambda attend: attend

    def supports(self, length: int) -> bool:
        return length >= self.min_length and length % TILE == 0

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array, window: int | None
    ) -> jax.Array:
        """The first three are [rows, heads, length, head_dim], and `segment_ids` is [rows, length]."""
        return self.per_device(partial(self._attend, window=window))(query, key, value, segment_ids)

    def _attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array, *, window: int | None
    ) -> jax.Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        _, heads, length, _ = query.shape
        mask: splash.Mask
        if window is None:
            mask = splash.FullMask((length, length))
            max_block = _MAX_BLOCK
        else:
            mask = splash.LocalMask((length, length), (window, window), offset=0)
            max_block = _MAX_BLOCK // 2  # Blocks outside the window are skipped, so smaller ones pay.
        block = next(size for size in range(max_block, 0, -TILE) if length % size == 0)

        # The fused backward pass writes the queries' gradient once for each block of keys.
        is_fused = length <= 2 * block
        block_sizes = splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=None if is_fused else block,
            block_kv_dq=None if is_fused else block,
            use_fused_bwd_kernel=is_fused,
        )
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=block_sizes,
            residual_checkpoint_name=OUTPUT_NAME,
            interpret=self.interpret,
        )
        return jax.vmap(kernel)(query, key, value, splash.SegmentIds(segment_ids, segment_ids))
