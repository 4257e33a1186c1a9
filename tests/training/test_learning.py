"""Training works: a model learns from its input, and does so in bfloat16 as in float32."""

import math
import random

import numpy as np
import pytest

import mlm_tpu
from mlm_tpu.architectures import ARCHITECTURES
from tests.support import ONE_BUCKET, SAVE_AT_THE_END, losses, tiny, write_lines

pytestmark = pytest.mark.slow

RESIDUES = "ACDEFGHIKLMNPQRSTVWY"


@pytest.mark.parametrize(
    ("overrides", "targets_per_residue"),
    [
        pytest.param(["model.arch=esm", "objective={mask_replace_prob: 1, random_replace_prob: 0}"], 1, id="esm"),
        pytest.param(["model.arch=t5"], 3, id="t5"),  # a sentinel, the residue and EOS
    ],
)
def test_a_model_learns_to_copy_a_hidden_residue_from_its_input(overrides, targets_per_residue, tmp_path):
    """Each protein repeats one residue and has one hidden. Without reading the others, a model can only guess it."""
    rng = random.Random(0)
    corpus = write_lines(tmp_path / "a.txt", [residue * rng.randint(4, 9) for residue in RESIDUES * 20])
    settings = "tokenizer.source=protein", f"data.validation={corpus}", "train.steps=200", "optimizer.decay_steps=200"
    summary = mlm_tpu.train(tiny(corpus, tmp_path / "run", *settings, *overrides, ONE_BUCKET, *SAVE_AT_THE_END))
    loss_of_guessing = math.log(len(RESIDUES)) / targets_per_residue
    assert summary["validation_loss"] < loss_of_guessing / 2


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_bfloat16_follows_the_curve_of_float32(arch, corpus, tmp_path):
    # As on an accelerator: scanned and rematerialised. Both precisions get the same dropout masks.
    model = f"model={{arch: {arch}, layers: 3, dropout: 0.1, remat: matmuls}}"
    curves = {}
    for precision in ("float32", "bfloat16"):
        overrides = model, f"train.precision={precision}", "train.steps=40", "optimizer.lr=3e-3"
        mlm_tpu.train(tiny(corpus, tmp_path / precision, *overrides, ONE_BUCKET, *SAVE_AT_THE_END))
        curves[precision] = np.array(losses(tmp_path / precision) + losses(tmp_path / precision, "validation"))

    learned = curves["float32"][0] - curves["float32"][-1]
    gap = abs(curves["bfloat16"] - curves["float32"])
    assert learned > 0.5
    assert 1e-5 < gap.max() < 0.02 * learned
