"""What a release stored opens in every later one.

Each folder with a my.yaml was written by `mlm-tpu train my.yaml` inside it. `next.json` has the losses that the same
release gave for the steps after. Add a folder when a format changes, and never change one.
"""

import json
import shutil
from pathlib import Path

import pytest

import mlm_tpu
from mlm_tpu.tokenization.tokenizer import Tokenizer
from tests.support import losses


@pytest.mark.parametrize("has_cache", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["cache", "no cache"])
@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("*/my.yaml")), ids=lambda file: file.parent.name)
def test_a_stored_run_resumes_with_the_same_losses(stored, has_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored.parent, tmp_path / "copy"))
    if has_cache:
        monkeypatch.delattr(Tokenizer, "encode_flat")  # The stored tokens must serve.
    else:
        shutil.rmtree("cache")
    expected = json.loads(Path("next.json").read_text())
    mlm_tpu.train(mlm_tpu.load_config("my.yaml", [f"train.steps={len(expected)}"]))
    assert losses(Path("run")) == pytest.approx(expected, abs=1e-4)
