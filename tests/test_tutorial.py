"""docs/tutorial.md as a reader follows it: from a wheel, in a folder outside the checkout."""

import csv
import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest
from safetensors import safe_open

from tests.support import ROOT, losses

pytestmark = pytest.mark.slow
_CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_SMALL = {
    "train: {steps: 600,": "model: {layers: 1, width: 16, ffn: 16}\nbatch: {buckets: [64]}\ntrain: {steps: 4,",
    "train: {epochs: 5,": "batch: {buckets: [64]}\ntrain: {steps: 4,",
}


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=3600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def wheel(tmp_path):
    call(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path / "dist", cwd=ROOT)
    [file] = (tmp_path / "dist").iterdir()
    return file


def follow(tutorial, folder, variables):
    """A block that begins with a file's name is saved, and a shell block is run. Returns what those printed."""
    folder.mkdir()
    options = {"cwd": folder, "env": os.environ | {"HF_HUB_OFFLINE": "1"} | variables}
    assert str(folder.parent) in call("python", "-c", "import mlm_tpu; print(mlm_tpu.__file__)", **options)
    assert "train.steps" in call("mlm-tpu", "schema", **options), "the wheel has the page that it is made from"
    printed = ""
    for language, code in _CODE_BLOCK.findall(tutorial):
        if language == "sh":
            printed += call("bash", "-euc", code, **options)
        else:
            (folder / code.splitlines()[0].removeprefix("# ")).write_text(code)

    assert losses(folder / "runs" / "qk-norm") != losses(folder / "runs" / "base")
    assert "Block (" in (folder / "comparison.html").read_text()
    with safe_open(folder / "classifier-bf16" / "model.safetensors", "numpy") as weights:
        assert weights.get_slice("classifier.weight").get_dtype() == "BF16"
    [prediction] = [json.loads(line) for line in printed.splitlines() if '"prediction"' in line]
    assert prediction["probabilities"].keys() == {"statements", "built-in types", "special methods"}
    return prediction["prediction"]


def test_its_commands_run_with_a_tiny_model(wheel, tmp_path):
    installed = tmp_path / "installed"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", installed, wheel)
    tutorial = (ROOT / "docs" / "tutorial.md").read_text()
    for written, small in _SMALL.items():
        assert written in tutorial
        tutorial = tutorial.replace(written, small)
    path = os.pathsep.join([str(installed / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    follow(tutorial, tmp_path / "work", {"PATH": path, "PYTHONPATH": str(installed)})


@pytest.mark.full_size
def test_as_written_in_a_fresh_environment_its_models_learn(wheel, tmp_path, xla_optimizations):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    call(tmp_path / "venv" / "bin" / "pip", "install", wheel)
    work = tmp_path / "work"
    variables = {"PATH": f"{tmp_path}/venv/bin{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    assert follow((ROOT / "docs" / "tutorial.md").read_text(), work, variables) == "built-in types"

    base, ablation, classifier = (
        json.loads((work / "runs" / name / "summary.json").read_text()) for name in ("base", "qk-norm", "classifier")
    )
    assert max(base["validation_loss"], ablation["validation_loss"]) < base["unigram_entropy"] - 1
    with (work / "parts.csv").open(encoding="utf-8") as file:
        classes = Counter(row["part"] for row in csv.DictReader(file))
    assert classifier["validation_accuracy"] > max(classes.values()) / classes.total() + 0.2
