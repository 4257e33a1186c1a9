"""What the TPU compiler is given, and what is made of its answer. `test_compiler.py` runs the compiler itself."""

import json
import re

import jax
import pytest

from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.tpu import compiler
from mlm_tpu.training import trainer
from tests.own_code.conftest import block
from tests.support import ONE_BUCKET, plan_for, tiny, tiny_arguments

GIB = 2**30


class TpuPlacement(Placement):
    def __init__(self, mesh):
        super().__init__(mesh)
        self.platform = "tpu"


@pytest.mark.parametrize(
    ("model", "kernels"),
    [("model.arch=modernbert", {"fwd", "dkv"}), ("model.arch=t5", set()), (block("WithAdapter"), {"fwd", "dkv"})],
    ids=["modernbert", "t5", "own block"],
)
def test_the_step_is_lowered_for_a_tpu_in_bfloat16_with_its_kernels(model, kernels, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "Placement", TpuPlacement)
    run_plan = plan_for(tiny(corpus, tmp_path, model, "batch.buckets=[256]", "batch.tokens=512"))
    objective = objective_for(run_plan.spec)
    on_tpu = trainer.build_trainer(run_plan.spec, objective, run_plan.config, jax.devices(), 16 * GIB)
    batch = {name: array[None] for name, array in run_plan.loader.batch(0).items()}

    traced = trainer.train_step_compiler(on_tpu).step.trace(on_tpu.state_shapes, batch)
    program = traced.lower(lowering_platforms=("tpu",)).as_text()

    assert set(re.findall(r'kernel_name = "splash_mha_([a-z]+)', program)) == kernels
    matmul_dtypes = re.findall(r"dot_general .* : \(tensor<[\dx]+(\w+)>", program)
    assert matmul_dtypes.count("bf16") > matmul_dtypes.count("f32")


@pytest.fixture
def plan_for_one_chip(command, corpus, tmp_path, monkeypatch):
    """Runs `plan --tpu`, with the CPU in the chip's place."""
    monkeypatch.setattr(compiler, "described_devices", lambda tpu_slice: jax.devices())
    monkeypatch.setattr(compiler, "is_installed", lambda: True)
    arguments = tiny_arguments(corpus, tmp_path, ONE_BUCKET)
    return lambda status, chip="--tpu=v5e-1": command("plan", *arguments, chip, "--json", status=status)


@pytest.mark.parametrize("chip", ["--tpu=v5e-1", "launch.tpu=v5e-1"])
def test_a_program_that_compiles_is_held_against_the_chips_memory(plan_for_one_chip, chip):
    stats = json.loads(plan_for_one_chip(status=0, chip=chip).out)
    assert (stats["devices"], stats["fits"], stats["hbm_limit_bytes"]) == (1, True, 16 * GIB)
    assert stats["hbm_bytes"] > 12 * stats["parameters"]  # The weights and Adam's two moments are 4 bytes each.


def test_a_program_that_the_compiler_refuses_is_reported_with_the_bytes_that_it_needs(plan_for_one_chip, monkeypatch):
    def refuse(lowered):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Used 30.50G of 15.75G hbm.")

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    printed = plan_for_one_chip(status=2)
    stats = json.loads(printed.out)
    assert (stats["fits"], stats["hbm_bytes"]) == (False, 30.5 * GIB)
    assert "mesh.fsdp" in printed.err.splitlines()[-1]
