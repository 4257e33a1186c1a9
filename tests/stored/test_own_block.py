"""A stored run with the user's own code and with data from memory: its fingerprints and its parts still hold."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import mlm_tpu
from tests.stored.test_variants import assert_same_metrics
from tests.stored.variants import logged_metrics

STORED = Path(__file__).with_name("own-block")


@pytest.mark.slow
@pytest.mark.every_python
def test_it_embeds_and_resumes_with_its_own_copy_of_the_code(tmp_path, monkeypatch):
    expected = json.loads((STORED / "expected.json").read_text())
    texts = (STORED.parent / "recipe-variants" / "data" / "b.txt").read_text().splitlines()
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED / "config.yaml", tmp_path)
    with tarfile.open(STORED / "run.tar.xz") as archive:
        archive.extractall(filter="data")

    np.testing.assert_allclose(mlm_tpu.load_model("run").embed(texts[:1]), expected["embedding"], atol=1e-5)
    mlm_tpu.train("config.yaml", {"train.steps": 4}, data={"train": texts})
    assert_same_metrics(logged_metrics(Path("run")), expected["metrics"])
