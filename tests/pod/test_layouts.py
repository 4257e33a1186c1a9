import json

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cosine
from scipy.stats import spearmanr

import mlm_tpu
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.training.trainer import build_trainer, create_state
from tests.pod.processes import call, run
from tests.support import TINY, losses, sentences, tiny_arguments, write_lines

pytestmark = pytest.mark.slow

LAYOUTS = {
    "three devices": (1, 3, []),
    "2 x 2 devices in microbatches": (2, 2, ["batch.accumulate=2"]),
    "fsdp": (1, 4, ["mesh.fsdp=4"]),
    "fsdp and tensor over two hosts": (2, 2, ["mesh.fsdp=2", "mesh.tensor=2"]),
    "pmap over two hosts": (2, 2, ["mesh.pmap=true"]),
}
WITH_EVALUATIONS = ("bert", "fsdp and tensor over two hosts"), ("t5", "pmap over two hosts")
TEXTS = [" ".join(text.split()[:3]) for text in sentences(24, seed=1)]


@pytest.fixture(scope="module")
def similarity(tmp_path_factory):
    rows = [f"{TEXTS[number]},{TEXTS[12 + number]},{number}" for number in range(12)]
    file = write_lines(tmp_path_factory.mktemp("sts") / "sts.csv", ["a,b,y", *rows])
    return f"evaluations=[{{name: sts, kind: similarity, path: {file}, column: a, pair: b, label: y}}]"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_losses(undisturbed, arguments, similarity, tmp_path, arch, layout):
    hosts, devices, overrides = LAYOUTS[layout]
    if (arch, layout) in WITH_EVALUATIONS:
        overrides = [*overrides, similarity]
    outputs = run(arguments(tmp_path, *overrides), hosts=hosts, devices=devices)
    for split in ("train", "validation"):
        assert losses(tmp_path, split) == pytest.approx(losses(undisturbed, split), abs=1e-4)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["train_programs"] == len(summary["buckets"]) == 2
    assert f"Devices: {hosts * devices} x cpu" in outputs[0]
    assert ["Training a " in output for output in outputs] == [True, False][:hosts]
    assert ["Exporting" in output for output in outputs] == [True, False][:hosts]
    if (arch, layout) in WITH_EVALUATIONS:
        first, second = np.split(mlm_tpu.load_model(tmp_path).embed(TEXTS), 2)
        expected = spearmanr(list(map(cosine, first, second)), -np.arange(len(first))).statistic
        assert summary["evaluations"] == {"sts": pytest.approx(expected)}
        assert all(f"sts score {expected:.4f}" in output for output in outputs)


@pytest.mark.parametrize(
    "mesh", [["mesh.fsdp=2", "mesh.tensor=2"], ["mesh.pmap=true"]], ids=["fsdp and tensor", "pmap"]
)
def test_the_splash_kernel_on_a_mesh_gives_xlas_losses(corpus, finished, tmp_path, mesh):
    common = "batch.buckets=[128]", "batch.tokens=512", "train.steps=3", "optimizer.lr=1e-3", "model.remat=matmuls"
    [output] = run(tiny_arguments(corpus, tmp_path, *common, *mesh, "model.attention=splash"), devices=4)
    assert "splash kernel at length 128" in output
    for split in ("train", "validation"):
        assert losses(tmp_path, split) == pytest.approx(losses(finished(*common), split), abs=1e-4)


def bytes_on_a_device(arch):
    def held(mesh, *, is_loaded=True):
        sizes = ["model.width=128", "model.heads=4", "model.ffn=512", "optimizer.name=adamw", "data.train=unread"]
        config = mlm_tpu.load_config(TINY, [*sizes, f"model.arch={arch}", f"mesh.{mesh}"])
        spec = ModelSpec.from_config(config.model, 1000, 0, 64)
        trainer = build_trainer(spec, objective_for(spec), config, jax.devices(), memory_limit=2**30)
        loaded = {name: np.ones(shape.shape, np.float32) for name, shape in trainer.network.shapes.items()}
        state = create_state(trainer, loaded if is_loaded else None)
        return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(state))

    return held("fsdp=1"), held("fsdp=2"), held("fsdp=4", is_loaded=False), held("tensor=4")


def test_the_bytes_on_a_device_fall_with_the_mesh(arch):
    whole, *parts = call(bytes_on_a_device, arch, devices=4)
    # Norms and biases stay whole; under tensor parallelism, so do BERT's positions and head.
    assert [part / whole for part in parts[:2]] == pytest.approx([1 / 2, 1 / 4], abs=0.01)
    assert 1 / 4 < parts[2] / whole < 0.3
