"""mlm_tpu, through `train` itself, at the rate that its own log gives."""

import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import mlm_tpu
from benchmarks.sides.work import Work, serve
from mlm_tpu.commands.plan import plan
from mlm_tpu.tracking.jsonl import read_metrics
from mlm_tpu.training.compiling import record_compilations


def matmul_flops(dtype: str) -> float:
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square, multiply, seconds = jnp.ones((size, size), dtype), jax.jit(jnp.matmul), []
    for _ in range(9):
        began = time.perf_counter()
        multiply(square, square).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / statistics.median(seconds)


def run(work: Work) -> dict[str, float]:
    jax.config.update("jax_enable_compilation_cache", False)
    warm_up = work.steps // 2
    overrides = [f"train.steps={warm_up + 2 * work.steps}", f"train.log_every={warm_up}", "launch.tpu=null"]
    config = mlm_tpu.load_config(f"{work.folder}/config.yaml", overrides)
    stats = plan(config)
    with record_compilations() as compiled:
        mlm_tpu.train(config, restart=True)
    lines = read_metrics(Path(work.folder) / "metrics.jsonl")
    seconds = sum((b["tokens"] - a["tokens"]) / b["tokens_per_second"] for a, b in zip(lines, lines[1:], strict=False))  # noqa: RUF007
    rate = (lines[-1]["tokens"] - lines[0]["tokens"]) / seconds
    flops = rate * stats["flops"] / stats["steps"] / work.tokens
    return {
        "tokens_per_second": rate,
        "compile_seconds": sum(compiled),
        "of_matmul": flops / matmul_flops(work.precision),
    }


if __name__ == "__main__":
    serve(run)
