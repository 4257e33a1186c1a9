"""The notebooks' install cell, with a stand-in for pip."""

import os
import sys
from types import ModuleType, SimpleNamespace

import IPython
import pytest
from packaging.requirements import Requirement

from tests.notebooks.kernel import NOTEBOOKS, code_cells, running_kernel
from tests.support import ROOT, write_lines

CELL, _, DRIVE_CELL, *_ = code_cells("masked_lm")
WHEEL = "mlm_tpu-0.1.0-py3-none-any.whl"


class Runtime:
    """A machine with its own packages, working folder, Drive and Kaggle inputs, all under `root`."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.restarts = 0
        self.namespace = {}
        self.modules = {}
        self._monkeypatch = monkeypatch
        (root / "content").mkdir()
        (root / "site").mkdir()
        self.pip_does("true")

    def install(self, package):
        write_lines(self.root / "site" / f"{package.replace('-', '_')}-1.dist-info/METADATA", ["Version: 1"])

    def add(self, path):
        """Puts a file there, or a checkout if the path has no suffix."""
        path = self.root / path
        project = (ROOT / "pyproject.toml").read_text()
        write_lines(path if path.suffix else path / "pyproject.toml", [project])
        return path

    def preload(self, name):
        module = self.modules[name] = ModuleType(name)
        module.__file__ = str(write_lines(self.root / "site" / f"{name}.py", []))
        os.utime(module.__file__, (0, 0))
        return module

    def pip_does(self, command):
        script = [
            "#!/bin/sh -e",
            f'cd "{self.root}/site"',
            '(IFS="|"; echo "$*") >> ../calls',
            "echo Collecting; echo A warning >&2",
            command,
            "mkdir -p mlm_tpu-1.dist-info; echo 'Version: 1' > mlm_tpu-1.dist-info/METADATA",
        ]
        write_lines(self.root / "python", script).chmod(0o755)

    def pip_calls(self):
        calls = self.root / "calls"
        return [line.split("|") for line in calls.read_text().splitlines()] if calls.exists() else []

    def requested(self):
        (call,) = self.pip_calls()
        assert call[:3] == ["-m", "pip", "install"]
        return [Requirement(text) for text in call[3:]]

    def run(self, source="", cell=CELL):
        """Returns the message with which the cell stopped, if it did."""
        cell = cell.replace('SOURCE = ""', f"SOURCE = {source!r}")
        for folder in ("/content/drive", "/kaggle/input", "/dev/nvidiactl"):
            cell = cell.replace(f'"{folder}', f'"{self.root}{folder}')
        shell = SimpleNamespace(kernel=self)
        with self._monkeypatch.context() as patch:
            patch.chdir(self.root / "content")
            patch.setattr(IPython, "get_ipython", lambda: shell)
            patch.setattr(sys, "path", [str(self.root / "site")])
            patch.setattr(sys, "executable", str(self.root / "python"))
            for name, module in self.modules.items():
                patch.setitem(sys.modules, name, module)
            try:
                exec(cell, self.namespace)
            except Exception as error:
                if type(error).__name__ != "Stop":
                    raise
                return str(error)

    def do_shutdown(self, restart):
        self.restarts += restart


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
    monkeypatch.setenv("USE_TORCH_XLA", "1")
    return Runtime(tmp_path, monkeypatch)


@pytest.fixture
def with_wheel(runtime):
    runtime.add(f"content/{WHEEL}")
    return runtime


def test_every_notebook_has_the_same_first_cell_and_drive_cell():
    for file in NOTEBOOKS.glob("*.ipynb"):
        cells = code_cells(file.stem)
        assert cells[0] == CELL, file
        assert {cell for cell in cells if "drive.mount" in cell} <= {DRIVE_CELL}, file


@pytest.mark.parametrize(
    ("installed", "has_gpu", "expected"),
    [
        ([], False, ["mlm-tpu"]),
        (["libtpu"], False, ["mlm-tpu tpu"]),
        (["libtpu-nightly"], False, ["mlm-tpu tpu"]),
        ([], True, ["mlm-tpu gpu"]),
        (["jax-cuda12-plugin"], True, ["mlm-tpu", "jax cuda12"]),
        (["jax-cuda13-plugin"], True, ["mlm-tpu", "jax cuda13"]),
        (["jax-cuda12-plugin"], False, ["mlm-tpu", "jax cuda12-local"]),
    ],
)
def test_one_pip_call_asks_for_what_the_runtime_needs(with_wheel, installed, has_gpu, expected):
    for package in installed:
        with_wheel.install(package)
    if has_gpu:
        write_lines(with_wheel.root / "dev/nvidiactl", [])
    assert with_wheel.run() is None
    assert [" ".join([wanted.name, *wanted.extras]) for wanted in with_wheel.requested()] == expected


def test_pips_output_is_shown_and_a_second_run_calls_no_pip(with_wheel, capsys):
    assert with_wheel.run() is None
    assert capsys.readouterr().out == "Collecting\nA warning\nmlm_tpu 1 is ready.\n"
    assert with_wheel.run() is None
    assert len(with_wheel.pip_calls()) == 1


def test_pytorch_is_kept_off_the_tpu_also_when_nothing_is_installed(runtime):
    runtime.install("mlm-tpu")
    assert runtime.run() is None
    assert os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] == os.environ["USE_TORCH_XLA"] == "0"


@pytest.mark.parametrize(
    "path",
    [
        "",
        "content/mlm_tpu",
        "content/my copy",
        f"content/{WHEEL}",
        "content/mlm-tpu-main (1).zip",
        "content/drive/MyDrive/mlm_tpu-0.1.0.tar.gz",
        "kaggle/input/code",
        "kaggle/input/datasets/owner/code/mlm_tpu-main",
    ],
)
def test_the_source_is_found_without_editing(runtime, path):
    write_lines(runtime.root / "content/other/pyproject.toml", ['name = "other"'])
    runtime.add("content/corpus.zip")
    source = runtime.add(path)
    assert runtime.run() is None
    assert runtime.requested()[0].url == source.as_uri()


def test_a_given_source_wins(with_wheel):
    url = "git+https://example.com/mlm_tpu.git@main"
    assert with_wheel.run(url) is None
    assert with_wheel.requested()[0].url == url


@pytest.mark.parametrize(("source", "cause"), [("", "Found no checkout"), ("mlm-tpu", "does not exist")])
def test_without_a_source_the_index_is_not_asked_for_the_name(runtime, source, cause):
    assert cause in runtime.run(source)
    assert runtime.pip_calls() == []


def test_colab_asks_for_an_upload(runtime):
    runtime.preload("google.colab").files = SimpleNamespace(upload=lambda: {runtime.add("content/code.zip").name: b""})
    assert runtime.run() is None
    assert runtime.requested()[0].url == (runtime.root / "content/code.zip").as_uri()


def test_kaggle_uses_neither_colabs_upload_nor_its_drive(runtime, monkeypatch, capsys):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    runtime.preload("google.colab")
    assert "add it as a dataset" in runtime.run()
    runtime.namespace.update(USE_DRIVE=True, OUTPUT="runs/a")
    runtime.run(cell=DRIVE_CELL)
    assert f"stays in {runtime.root}/content/runs/a" in capsys.readouterr().out


def test_the_drive_cell_can_be_run_twice(with_wheel):
    mounts = []
    with_wheel.preload("google.colab").drive = SimpleNamespace(mount=mounts.append)
    with_wheel.run()
    with_wheel.namespace.update(USE_DRIVE=True, OUTPUT="runs/a")
    with_wheel.run(cell=DRIVE_CELL)
    with_wheel.run(cell=DRIVE_CELL)
    assert with_wheel.namespace["OUTPUT"] == f"{mounts[0]}/MyDrive/runs/a"


@pytest.mark.parametrize(("pip", "restarts"), [("touch loaded.py", 1), ("rm loaded.py", 1), ("touch not_loaded.py", 0)])
def test_the_kernel_restarts_only_if_pip_replaced_an_imported_file(with_wheel, pip, restarts):
    with_wheel.preload("loaded")
    with_wheel.pip_does(pip)
    message = with_wheel.run()
    assert with_wheel.restarts == restarts
    assert "already imported: loaded." in message if restarts else message is None


def test_a_failed_pip_stops_the_notebook_and_what_it_replaced_is_remembered(with_wheel):
    with_wheel.preload("loaded")
    with_wheel.pip_does("touch loaded.py; exit 3")
    assert "pip failed with status 3" in with_wheel.run()
    assert with_wheel.restarts == 0
    with_wheel.pip_does("true")
    assert "already imported: loaded." in with_wheel.run()


def test_a_saved_run_in_kaggle_warns_and_keeps_its_kernel(with_wheel, monkeypatch, capsys):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    with_wheel.preload("loaded")
    with_wheel.pip_does("touch loaded.py")
    assert with_wheel.run() is None
    assert with_wheel.restarts == 0
    assert "already imported: loaded." in capsys.readouterr().out


@pytest.mark.slow
def test_a_real_kernel_shows_the_message_skips_the_later_cells_and_exits(with_wheel):
    root = with_wheel.root
    with_wheel.preload("loaded")
    with_wheel.pip_does("touch loaded.py")
    set_up = f"import sys; sys.executable = '{root}/python'; sys.path.append('{root}/site'); import loaded"
    cell = CELL.replace('is_installed("mlm-tpu")', 'is_installed("absent")')
    with running_kernel(sys.executable, root / "content") as kernel:
        statuses, shown = kernel.run_all([set_up, cell, "print('later')"])
        assert statuses == ["ok", "error", "aborted"]
        assert shown.endswith('Then choose "Run all" again.')
        assert "Traceback" not in shown
        kernel.wait_for_exit()
