"""A run keeps the format versions that it began with, whatever the newest are."""

import json
import shutil
from pathlib import Path

import pytest

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.commands.prepare import prepare
from tests.support import ROOT, losses

STORED = ROOT / "tests" / "stored" / "format-1"


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    return Path("run")


def versions_of(run):
    stored = json.loads((run / "run.json").read_text())
    return stored["schedule"], stored["token_store"]


@pytest.mark.slow
def test_an_old_run_resumes_twice_in_its_own_formats_and_a_new_one_beside_it_gets_the_newest(stored_run):
    expected = json.loads(Path("next.json").read_text())

    for steps in (len(expected) - 1, len(expected)):
        mlm_tpu.train(mlm_tpu.load_config("my.yaml", [f"train.steps={steps}"]))
        assert versions_of(stored_run) == (1, 1)
    assert losses(stored_run) == pytest.approx(expected, abs=1e-4)
    assert not Path("cache/parts").exists()

    prepare(mlm_tpu.load_config("my.yaml", ["output_dir=new"]))
    assert versions_of(Path("new")) == (2, 2)
    assert Path("cache/parts").exists()


@pytest.mark.parametrize("key", ["format", "schedule", "token_store"])
def test_a_run_of_a_later_release_is_refused(stored_run, key):
    stored = json.loads((stored_run / "run.json").read_text())
    (stored_run / "run.json").write_text(json.dumps(stored | {key: 99}))
    with pytest.raises(UserError, match=r"has format 99.*\nUpgrade"):
        mlm_tpu.train(mlm_tpu.load_config("my.yaml"))
