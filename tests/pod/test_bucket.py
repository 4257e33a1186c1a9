import json
import re
import subprocess
import sys

import pytest

from tests.isolation import isolated
from tests.support import ROOT, contents, losses


@pytest.mark.slow
def test_a_run_in_a_bucket_stops_resumes_on_a_new_host_and_exports(arch, undisturbed, arguments, corpus, tmp_path):
    given = arguments("gs://bucket/runs/one[1]")
    scenario = "tests.pod.bucket_round_trip", corpus, tmp_path, *given
    command = isolated(sys.executable, "-m", "tests.pod.bucket", sys.executable, "-m", *scenario)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout + done.stderr

    report = json.loads((tmp_path / "report.json").read_text())
    assert ["Tokenizing" in output for output in report["outputs"][::2]] == [True, False]
    stopped_at = int(re.search(r"Stopped at step (\d+),", report["outputs"][0])[1])
    assert 12 <= stopped_at < 30
    assert f"Resuming from step {stopped_at} " in report["outputs"][2]
    assert losses(tmp_path) == pytest.approx(losses(undisturbed), abs=1e-4)
    assert contents(tmp_path / "exported") == contents(tmp_path / "hf")
    run = [name.removeprefix("bucket/runs/one[1]/") for name in report["objects"] if "/one[1]/" in name]
    assert {name.split("/")[1] for name in run if name.startswith("checkpoints/")} - {""} == {"20", "30", "40"}
    assert any(name.startswith("tensorboard/") for name in run)
    assert not any(name.endswith("half") for name in run)
    assert "bucket/runs/one1/checkpoints/30/kept" in report["after_restart"]
    if arch == "bert":
        assert {f"bucket/runs/one[1]/earlier/1/{name}" for name in run if not name.endswith("/")} <= {
            *report["after_restart"]
        }
