"""What the TPU compiler makes of BERT-base at 16 x 512 on one v5e chip, beside Transformers Flax. Nothing is run."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mlm_tpu
from benchmarks.sides import transformers_flax
from benchmarks.sides.work import Work
from benchmarks.speed import BASE
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tpu.chips import Slice
from mlm_tpu.tpu.compiler import described_devices
from mlm_tpu.training.trainer import build_trainer, train_step_compiler

CHIP, VOCABULARY, BUCKET = Slice.named("v5e-1"), 30522, Bucket(length=512, targets=80, rows=16)
SETTINGS = [["model.scan=false", "model.remat=none"], [], ["model.remat=full"]]


def ours(devices: list[Any], overrides: list[str]) -> Any:
    config = mlm_tpu.load_config(
        "bert-base", ["data.train=unread", "model.dropout=0", "batch.accumulate=1", *overrides]
    )
    spec = ModelSpec.from_config(config.model, VOCABULARY, 0, BUCKET.length)
    trainer = build_trainer(spec, objective_for(spec), config, devices, CHIP.device_memory)
    row = dict.fromkeys(("input_ids", "segment_ids", "positions"), np.zeros((1, BUCKET.length), np.int32))
    row |= dict.fromkeys(("target_positions", "labels"), np.zeros((1, BUCKET.targets), np.int32))
    program, _ = train_step_compiler(trainer).compile_bucket(BUCKET, row)
    return program.executable


def theirs(devices: list[Any]) -> Any:
    model = transformers_flax.model_of(Work("", "bert", BASE, 0, 0, "bfloat16"), VOCABULARY, _do_init=False)
    weights, rows = model.params_shape_tree, jax.ShapeDtypeStruct((BUCKET.rows, BUCKET.length), np.int32)
    state = weights, jax.eval_shape(transformers_flax.OPTIMIZER.init, weights)
    chip = jax.sharding.SingleDeviceSharding(devices[0])
    step = jax.jit(transformers_flax.step_of(model), in_shardings=chip, donate_argnums=0)
    return step.lower(state, dict.fromkeys(("input_ids", "attention_mask", "labels"), rows)).compile()


def measured(build: Callable[[], Any]) -> dict[str, float]:
    began = time.perf_counter()
    compiled = build()
    return {
        "compile s": time.perf_counter() - began,
        "GB accessed": compiled.cost_analysis()["bytes accessed"] / 1e9,
        "GB temporaries": compiled.memory_analysis().temp_size_in_bytes / 1e9,
    }


def biased_attention(devices: list[Any], *, kernel: bool) -> Any:
    """T5's attention alone, forwards and backwards. Of the kernels, only flash attention takes a bias."""
    from jax.experimental.pallas.ops.tpu.flash_attention import SegmentIds, flash_attention

    from mlm_tpu.models.attention import AttentionMask, attend
    from mlm_tpu.models.dropout import Dropout

    def total(heads: list[jax.Array], bias: jax.Array, segments: jax.Array) -> jax.Array:
        if kernel:
            whole = jax.numpy.broadcast_to(bias, (BUCKET.rows, *bias.shape))
            return flash_attention(*heads, whole, SegmentIds(segments, segments)).sum()
        return attend(*heads, AttentionMask(segments, segments, bias=bias), Dropout()).sum()

    shape = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(devices[0]))
    shapes = [shape((16, 12, 512, 64), "bfloat16")] * 3, shape((12, 512, 512), "float32"), shape((16, 512), "int32")
    return jax.jit(jax.value_and_grad(total, (0, 1))).lower(*shapes).compile()


def show(title: str, costs: dict[str, float], peer: dict[str, float]) -> None:
    print(f"{title:42}", *(f"{v:7.2f} {k} ({v / peer[k]:.2f}x)" for k, v in costs.items()), flush=True)


def main() -> None:
    # Its BERT runs on our jax, so one compiler serves both.
    sys.path.insert(0, str(Path(sys.prefix) / "transformers4"))
    jax.config.update("jax_enable_compilation_cache", False)
    devices = described_devices(CHIP)
    peer = measured(partial(theirs, devices))
    show("Transformers Flax", peer, peer)
    for overrides in SETTINGS:
        show(" ".join(overrides) or "defaults", measured(partial(ours, devices, overrides)), peer)
    xla, flash = (measured(partial(biased_attention, devices, kernel=kernel)) for kernel in (False, True))
    show("T5's attention, XLA", xla, xla)
    show("T5's attention, flash kernel", flash, xla)


if __name__ == "__main__":
    main()
