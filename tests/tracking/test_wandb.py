import json
import os
import subprocess
import sys

import pytest

from mlm_tpu import Interrupted
from mlm_tpu.tpu.launching.environment import requirements_text
from mlm_tpu.tracking.tracker import OptionalTracker
from tests.isolation import isolated
from tests.support import ROOT, metrics, tiny_arguments


@pytest.mark.slow
def test_the_real_client_gets_every_line_once_and_a_resumed_run_keeps_its_id(corpus, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    command = isolated(sys.executable, "-m", "tests.tracking.wandb_offline", corpus, tmp_path)
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert len(found) == 4, "only the first host reports"
    first, resumed, restarted, callers = map(
        dict(found).get, ["first", "resumed by two hosts", "restarted", "the caller's"]
    )

    assert first["id"] == resumed["id"] != restarted["id"]
    assert (first["project"], first["name"], first["is_finished"]) == ("mlm-tpu", "run", True)
    assert first["config"]["optimizer"]["lr"] == 0.01
    assert "hunter2" not in str(found)
    for split in ("train", "validation"):
        key = f"{split}/loss"
        reported = [(line["step"], line[key]) for line in first["lines"] + resumed["lines"] if key in line]
        assert reported == [(line["step"], line["loss"]) for line in metrics(tmp_path / "run" / "earlier" / "1", split)]
    assert callers["id"] == "mine"
    assert [line.get("step") for line in callers["lines"]] == [2, 2, None]


class Failing:
    def __init__(self, failing_call, error=RuntimeError):
        self.calls = []
        self._failing_call = failing_call
        self._error = error

    def __getattr__(self, name):
        def call(*_):
            self.calls.append(name)
            if name == self._failing_call:
                raise self._error("The server is down.")
            return self

        return call


@pytest.mark.parametrize(
    ("failing_call", "calls"),
    [
        ("open", ["open"]),
        ("log", ["open", "log", "close"]),
        ("flush", ["open", "log", "flush", "close"]),
        ("close", ["open", "log", "flush", "log", "close"]),
    ],
)
def test_a_tracker_that_fails_warns_once_and_is_still_closed(capsys, failing_call, calls):
    failing = Failing(failing_call)
    tracker = OptionalTracker("W&B", failing.open)
    tracker.log(1, "train", {})
    tracker.flush()
    tracker.log(2, "train", {})
    tracker.close()
    assert failing.calls == calls
    assert capsys.readouterr().err.count("W&B has failed, and the run goes on without it: The server is down.") == 1


def test_a_signal_that_arrives_inside_a_tracker_is_not_swallowed():
    with pytest.raises(Interrupted):
        OptionalTracker("W&B", Failing("open", Interrupted).open)


def test_a_run_ends_well_although_wandb_cannot_start(command, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("mlm_tpu.commands.stages.trackers.WandbTracker", Failing("open").open)
    printed = command("train", *tiny_arguments(corpus, tmp_path, "train.report_to=[tensorboard, wandb]"))
    assert "W&B has failed" in printed.err
    assert len(metrics(tmp_path)) == 12
    assert any((tmp_path / "tensorboard").iterdir())


def test_without_the_package_the_config_is_refused_at_the_start(command, corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    printed = command("train", *tiny_arguments(corpus, tmp_path / "run", "train.report_to=wandb"), status=2)
    assert 'pip install ".[wandb]"' in printed.err
    assert not (tmp_path / "run").exists()


def test_the_workers_install_it_only_if_it_is_used():
    assert "wandb" not in requirements_text([])
    assert requirements_text([], ["wandb"]).splitlines()[-1].startswith("wandb>=")
