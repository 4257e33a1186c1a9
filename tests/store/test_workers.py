"""Other processes and Ray's nodes write the parts that this process would, and end when it does."""

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from unittest import mock

import psutil
import pytest

from mlm_tpu import UserError
from mlm_tpu.cache import Cache
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.store.building import builder, part_writer
from mlm_tpu.store.building.builder import PartBuilder
from mlm_tpu.store.building.workers import Workers
from mlm_tpu.tokenization.loading import load_tokenizer
from tests.isolation import isolated
from tests.store.part_reading import part_files
from tests.support import ROOT, sentences, tiny_arguments, write_lines

# A script without a __main__ guard
SCRIPT = """
import signal, sys
from pathlib import Path
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it as ignored.
from mlm_tpu.cache import Cache
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.store.building import builder
from mlm_tpu.store.building.workers import Workers
from mlm_tpu.tokenization.loading import load_tokenizer

print("started", flush=True)
folder = Path(sys.argv[1])
builder.MIN_BYTES_FOR_PROCESSES = 0
corpus = Corpus("key", sorted(folder.glob("*.txt")), ReadingOptions(transform=f"{folder}/hook.py:f"))
try:
    builder.PartBuilder(corpus, load_tokenizer("protein"), Cache(folder / "cache"), Workers(2)).parts()
except KeyboardInterrupt:
    sys.exit(130)
"""
# At the record STALL, a worker that has that variable stops, and any other waits until one has stopped.
STALLING_HOOK = """
import os, pathlib, time
from mlm_tpu.store.building import part_writer

part_writer.SHARD_CHARACTERS = 2000  # in the workers too
folder = pathlib.Path(__file__).parent

def f(text):
    if text == "STALL" and "STALL" in os.environ:
        (folder / f"{os.getpid()}.stalled").touch()
        time.sleep(600)
    while text == "STALL" and not list(folder.glob("*.stalled")):
        time.sleep(0.1)
    return text
"""


@pytest.fixture
def files(tmp_path):
    return [write_lines(tmp_path / f"{seed}.txt", sentences(100, seed)) for seed in range(4)]


@pytest.fixture
def build(tmp_path, tokenizers, monkeypatch):
    monkeypatch.setattr(builder, "MIN_BYTES_FOR_PROCESSES", 0)

    def build(files, workers, cache="cache", tokenizer=tokenizers["t5"], **options):
        corpus = Corpus("key", files, ReadingOptions(**options))
        return PartBuilder(corpus, tokenizer, Cache(tmp_path / cache), workers).parts()

    return build


@pytest.fixture
def stalling_hook(tmp_path, monkeypatch):
    monkeypatch.setattr(part_writer, "SHARD_CHARACTERS", 2000)
    return write_lines(tmp_path / "hook.py", [STALLING_HOOK])


def end_with_a_stall(files):
    for file in files:
        file.write_text(f"{file.read_text()}STALL\n")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_workers_write_the_same_bytes_with_a_hook_that_imports_its_neighbour(build, files, tmp_path):
    write_lines(tmp_path / "beside_the_hook.py", ["SUFFIX = ' moth'"])
    hook = [
        "import os, pathlib, sys, beside_the_hook",
        "pathlib.Path(__file__).with_name(f'{os.getpid()}.loaded').write_text(str('jax' in sys.modules))",
        "def f(text): return text + beside_the_hook.SUFFIX",
    ]
    options = {"transform": f"{write_lines(tmp_path / 'hook.py', hook)}:f", "holdout_by": "file"}
    alone = build(files, Workers(1), "alone", **options)
    (tmp_path / f"{os.getpid()}.loaded").unlink()
    assert not list(tmp_path.glob("*.loaded"))

    assert build(files, Workers(2), **options) == alone
    assert part_files(tmp_path / "cache") == part_files(tmp_path / "alone")
    had_jax = {file.read_text() for file in tmp_path.glob("*.loaded") if file.stem != str(os.getpid())}
    assert had_jax == {"False"}


@pytest.mark.slow
def test_the_error_of_the_first_file_is_reported_though_a_later_one_fails_sooner(build, tmp_path):
    hook = [
        "import pathlib, time",
        "failed = pathlib.Path(__file__).with_name('failed')",
        "def f(text):",
        "    while text == 'first' and not failed.exists(): time.sleep(0.3)",
        "    failed.touch()",
        "    raise ValueError(text)",
    ]
    files = [write_lines(tmp_path / f"{text}.txt", [text]) for text in ("first", "second")]
    with pytest.raises(UserError, match=r"raised ValueError: first, at .*first.txt, line 1.\nFix it"):
        build(files, Workers(2), transform=f"{write_lines(tmp_path / 'hook.py', hook)}:f")


@pytest.mark.slow
def test_a_killed_worker_is_an_error_with_a_remedy(build, files, tmp_path):
    hook = write_lines(
        tmp_path / "hook.py", ["import os", f"def f(text): assert os.getpid() != {os.getpid()}; os._exit(9)"]
    )
    with pytest.raises(UserError, match=r"worker process was killed.*\n.*fewer --workers"):
        build(files, Workers(2), transform=f"{hook}:f")


def test_a_hook_from_the_running_script_stays_in_its_process(build, files, monkeypatch):
    seen = []
    monkeypatch.setattr(sys.modules["__main__"], "in_a_notebook", lambda text: seen.append(text) or text, raising=False)
    build(files, Workers(2), transform="__main__:in_a_notebook")
    assert len(seen) == 400
    with pytest.raises(UserError, match="Ray's nodes cannot load it"):
        build(files, Workers(ray_address="auto"), "other", transform="__main__:in_a_notebook")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["kill", "ctrl-c"])
def test_workers_end_with_their_parent_and_the_build_resumes(build, files, tmp_path, stalling_hook, ending):
    end_with_a_stall(files[2:])
    command = [sys.executable, write_lines(tmp_path / "script.py", [SCRIPT]), tmp_path]
    environment = os.environ | {"STALL": "1", "PYTHONPATH": str(ROOT)}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, env=environment, start_new_session=True, **output) as parent:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.stalled"))) == 2)
            descendants = parent.children(recursive=True)
            if ending == "kill":
                parent.kill()
            else:
                os.killpg(parent.pid, signal.SIGINT)
            printed, _ = parent.communicate(timeout=120)
            wait_until(lambda: all(map(has_ended, descendants)))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)

    assert printed.count("started") == 1
    if ending == "ctrl-c":
        assert (parent.returncode, printed) == (130, "started\nTokenizing key ...\n")
    assert len(list(tmp_path.glob("cache/parts/*/part.json"))) == 2
    assert len(list(tmp_path.glob("cache/parts/*/shard-00001.json"))) == 4
    for cache in ("cache", "alone"):
        build(files, Workers(1), cache, load_tokenizer("protein"), transform=f"{stalling_hook}:f")
    assert part_files(tmp_path / "cache") == part_files(tmp_path / "alone")


def test_prepare_starts_as_many_processes_as_it_is_told(command, files, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "MIN_BYTES_FOR_PROCESSES", 0)
    monkeypatch.setattr(builder, "map_in_processes", mock.Mock(side_effect=UserError("stopped")))
    arguments = tiny_arguments(tmp_path / "*.txt", tmp_path / "run", f"data.cache_dir={tmp_path}/cache")
    command("prepare", *arguments, "--workers", 3, status=2)
    assert builder.map_in_processes.call_args.kwargs["processes"] == 3
    assert "Give only one" in command("prepare", *arguments, "--workers", 3, "--ray", "auto", status=2).err


def test_without_ray_the_error_names_the_extra(command, corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    arguments = tiny_arguments(corpus, tmp_path / "run", f"data.cache_dir={tmp_path}/cache")
    assert "pip install 'mlm-tpu[ray]'" in command("prepare", *arguments, "--ray", "auto", status=2).err


@pytest.mark.slow
def test_ray_survives_a_lost_node_and_writes_the_same_bytes(build, files, tmp_path, stalling_hook):
    end_with_a_stall(files)
    command = isolated(sys.executable, "-m", "tests.store.on_ray", tmp_path)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr

    build(files, Workers(1), "alone", load_tokenizer("protein"), transform=f"{stalling_hook}:f")
    assert part_files(tmp_path / "cache") == part_files(tmp_path / "alone")


def test_a_hook_reaches_a_worker_with_the_fingerprint_of_its_run_unless_its_code_has_changed(tmp_path):
    helper = write_lines(tmp_path / "helper_of_the_hook.py", ["SUFFIX = ' moth'"])
    lines = ["import helper_of_the_hook", "def f(text): return text + helper_of_the_hook.SUFFIX"]
    hook = Hook("data.transform", f"{write_lines(tmp_path / 'hook.py', lines)}:f")
    assert hook.fingerprint != hook.own_fingerprint
    hook.fingerprint = hook.own_fingerprint  # as in a run that the first release began
    pickled = pickle.dumps(hook)
    assert pickle.loads(pickled).fingerprint == hook.own_fingerprint

    write_lines(helper, ["SUFFIX = ' otter'"])
    with pytest.raises(UserError, match="changed while the data was being prepared"):
        pickle.loads(pickled)
