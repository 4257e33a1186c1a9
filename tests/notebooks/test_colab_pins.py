"""A notebook from its first cell to its last, with the real pip, in a copy of the environment of `make test-colab`."""

import shutil
import subprocess
import zipfile

import pytest

from tests.notebooks.kernel import code_cells, running_kernel
from tests.support import ROOT

COLAB = ROOT / ".venv-colab"
PRELOAD = "import matplotlib.pyplot, numpy, pandas, requests"
SMALL = """
STEPS = 4
MORE = ["model.layers=1", "model.width=16", "model.ffn=16", "batch.buckets=[64]", "batch.max_length=64"]
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (COLAB / ".installed").exists(), reason="needs Colab's packages: make test-colab"),
    pytest.mark.usefixtures("xla_optimizations"),
]


def upload_zip(folder):
    with zipfile.ZipFile(folder / "mlm_tpu-main.zip", "w") as archive:
        patterns = ("pyproject.toml", "README.md", "mlm_tpu/**/*", "configs/*", "docs/*")
        for file in (file for pattern in patterns for file in ROOT.glob(pattern)):
            archive.write(file, "mlm_tpu-main" / file.relative_to(ROOT))


# Colab's images had jax 0.7.2 in early 2026. The jax that replaces it needs a newer numpy.
@pytest.mark.parametrize(
    ("older_pins", "replaced"),
    [([], "psutil"), (["jax==0.7.2", "jaxlib==0.7.2"], "numpy")],
    ids=["current", "older_jax"],
)
def test_a_notebook_installs_restarts_once_and_trains(older_pins, replaced, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python = shutil.copytree(COLAB, tmp_path / "venv", symlinks=True) / "bin" / "python"
    if older_pins:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *older_pins], check=True)
    content = tmp_path / "content"
    content.mkdir()
    upload_zip(content)
    install, parameters, *others = code_cells("masked_lm")
    cells = [PRELOAD, install, parameters + SMALL, *others]

    with running_kernel(python, content) as kernel:
        statuses, shown = kernel.run_all(cells)
        assert statuses == ["ok", "error"] + ["aborted"] * (len(cells) - 2), shown
        assert "Successfully installed" in shown
        assert replaced in shown.partition("already imported:")[2], shown
        kernel.wait_for_exit()

    with running_kernel(python, content) as kernel:
        statuses, shown = kernel.run_all(cells)
    assert set(statuses) == {"ok"}, shown
    assert "Requirement already satisfied" not in shown
    assert (content / "runs/masked-lm/hf/model.safetensors").exists()
