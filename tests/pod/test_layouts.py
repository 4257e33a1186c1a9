import json
import subprocess
import sys

import pytest

import mlm_tpu
from tests.pod.processes import train
from tests.support import TINY, environment, losses, tiny, tiny_arguments

pytestmark = pytest.mark.slow

LAYOUTS = {
    "three devices": (1, 3, []),
    "2 x 2 devices in passes": (2, 2, ["batch.accumulate=2"]),
    "fsdp": (1, 4, ["mesh.fsdp=4"]),
    "fsdp and tensor over two hosts": (2, 2, ["mesh.fsdp=2", "mesh.tensor=2"]),
    "pmap over two hosts": (2, 2, ["mesh.pmap=true"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_losses(undisturbed, arguments, tmp_path, layout):
    hosts, devices, overrides = LAYOUTS[layout]
    outputs = train(arguments(tmp_path, *overrides), hosts=hosts, devices=devices)
    for split in ("train", "validation"):
        assert losses(tmp_path, split) == pytest.approx(losses(undisturbed, split), abs=1e-4)
    assert json.loads((tmp_path / "summary.json").read_text())["train_programs"] == 2
    assert f"Devices: {hosts * devices} x cpu" in outputs[0]
    assert ["Training a " in output for output in outputs] == [True, False][:hosts]
    assert ["Exporting" in output for output in outputs] == [True, False][:hosts]


@pytest.mark.parametrize(
    "mesh", [["mesh.fsdp=2", "mesh.tensor=2"], ["mesh.pmap=true"]], ids=["fsdp and tensor", "pmap"]
)
def test_the_splash_kernel_on_a_mesh_gives_xlas_losses(corpus, tmp_path, mesh):
    common = "batch.buckets=[128]", "batch.tokens=512", "train.steps=3", "optimizer.lr=1e-3", "model.remat=matmuls"
    mlm_tpu.train(tiny(corpus, tmp_path / "xla", *common))
    [output] = train(tiny_arguments(corpus, tmp_path / "splash", *common, *mesh, "model.attention=splash"), devices=4)
    assert "splash kernel at length 128" in output
    for split in ("train", "validation"):
        assert losses(tmp_path / "splash", split) == pytest.approx(losses(tmp_path / "xla", split), abs=1e-4)


BYTES_HELD = """
import json, sys, jax, mlm_tpu
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.training.setup import Setup

for mesh in ("fsdp=1", "fsdp=2", "fsdp=4", "tensor=4"):
    sizes = ["model.width=128", "model.heads=4", "model.ffn=512", "optimizer.name=adamw", "data.train=unread"]
    config = mlm_tpu.load_config(sys.argv[1], [*sizes, f"model.arch={sys.argv[2]}", f"mesh.{mesh}"])
    setup = Setup(ModelSpec.of(config.model, 1000, 0, 64), config, jax.devices())
    loaded = {name: jax.numpy.ones(s.shape) for name, s in setup.network.shapes.items()} if mesh != "fsdp=4" else None
    state = setup.initial_state(jax.device_get(loaded))
    print(sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(state)))
"""


def test_the_bytes_on_a_device_fall_with_the_mesh(arch):
    done = subprocess.run(
        [sys.executable, "-c", BYTES_HELD, TINY, arch], env=environment(4), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    whole, *parts = map(int, done.stdout.split())
    # Norms and biases stay whole; under tensor parallelism, so do BERT's positions and head.
    assert [part / whole for part in parts[:2]] == pytest.approx([1 / 2, 1 / 4], abs=0.01)
    assert 1 / 4 < parts[2] / whole < 0.3
