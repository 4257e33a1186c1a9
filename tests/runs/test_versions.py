"""A run keeps the format versions that it began with, whatever the newest are."""

import json
import shutil
from pathlib import Path

import pytest

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.batching import building
from mlm_tpu.batching.epoch_sampler import EpochSampler
from mlm_tpu.runs import manifest
from tests.support import ROOT, losses

STORED = ROOT / "tests" / "stored" / "format-1"


class OtherSampler(EpochSampler):
    def sample(self, seed, epoch, window):
        return super().sample(seed + 1, epoch, window)


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    return Path("run")


def batch_order_of(run):
    return json.loads((run / "run.json").read_text())["schedule"]


@pytest.mark.slow
def test_after_a_new_batch_order_an_old_run_resumes_twice_in_its_own(stored_run, monkeypatch):
    monkeypatch.setitem(building.SAMPLERS, 2, lambda examples, tokens, mixing: OtherSampler(examples.lengths, tokens))
    monkeypatch.setattr(manifest, "NEWEST_VERSIONS", manifest.FormatVersions(run=1, batch_order=2, token_store=1))
    expected = json.loads(Path("next.json").read_text())

    for steps in (len(expected) - 1, len(expected)):
        mlm_tpu.train(mlm_tpu.load_config("my.yaml", [f"train.steps={steps}"]))
        assert batch_order_of(stored_run) == 1
    assert losses(stored_run) == pytest.approx(expected, abs=1e-4)

    mlm_tpu.train(mlm_tpu.load_config("my.yaml", ["output_dir=new"]))
    assert batch_order_of(Path("new")) == 2
    assert losses(Path("new")) != pytest.approx(expected[:2], abs=1e-4)


@pytest.mark.parametrize("key", ["format", "schedule"])
def test_a_run_of_a_later_release_is_refused(stored_run, key):
    stored = json.loads((stored_run / "run.json").read_text())
    (stored_run / "run.json").write_text(json.dumps(stored | {key: 99}))
    with pytest.raises(UserError, match=r"has format 99.*\nUpgrade"):
        mlm_tpu.train(mlm_tpu.load_config("my.yaml"))
