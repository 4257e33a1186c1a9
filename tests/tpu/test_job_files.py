import subprocess
import sys

import pytest
import yaml

from mlm_tpu.readers.hooks import Hook
from mlm_tpu.tpu.job_files import config_files
from tests.support import ROOT, tiny, write_lines

_ON_A_WORKER = """
import sys, yaml
sys.path.append(sys.argv[1])
from mlm_tpu.readers.hooks import Hook
hook = Hook("data.transform", yaml.safe_load(open("config.yaml"))["data"]["transform"])
print(hook("Otter", where=str), hook.fingerprint)
"""


@pytest.mark.slow
def test_a_hook_that_imports_through_its_own_package_is_the_same_on_a_worker(tmp_path, monkeypatch):
    laptop = tmp_path / "laptop"
    sources = {
        "zoo/__init__.py": [],
        "zoo/unused.py": [],
        "zoo/case.py": ["upper = str.upper"],
        "zoo/late.py": ["MARK = '!'"],
        "zoo/text/words.py": ["from ..case import upper"],
        "zoo/text/neighbour.py": ["from zoo.text.words import upper"],
        "zoo/text/hook.py": [
            "from neighbour import upper",
            "def shout(text):",
            "    from zoo.late import MARK",
            "    return upper(text) + MARK",
        ],
    }
    for path, lines in sources.items():
        write_lines(laptop / path, lines)
    monkeypatch.syspath_prepend(laptop)
    reference = f"{laptop}/zoo/text/hook.py:shout"
    hook = Hook("data.transform", reference)
    assert hook("Otter", where=str) == "OTTER!"

    files = config_files(tiny("gs://b/c", "gs://b/r", f"data.transform={reference}"))
    for path, content in files.items():
        file = tmp_path / "job" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    command = [sys.executable, "-c", _ON_A_WORKER, ROOT]
    worker = subprocess.run(command, cwd=tmp_path / "job", capture_output=True, text=True, timeout=60)

    # The fingerprint is part of the store's key: with another, the slice would tokenize the corpus again.
    assert worker.stdout.split() == ["OTTER!", hook.fingerprint], worker.stderr
    assert not any(path.endswith("unused.py") for path in files)


def test_the_hooks_of_an_evaluation_and_of_its_sources_travel_with_the_config(tmp_path):
    hooks = [write_lines(tmp_path / f"{name}.py", [f"clean = str.{name}"]) for name in ("lower", "upper")]
    train = f"{{path: gs://b/train.csv, transform: '{hooks[1]}:clean'}}"
    entry = f"name: e, kind: linear_probe, path: gs://b/e.csv, label: y, transform: '{hooks[0]}:clean', train: {train}"
    files = config_files(tiny("gs://b/c", "gs://b/r", f"evaluations=[{{{entry}}}]"))
    [sent] = yaml.safe_load(files["config.yaml"])["evaluations"]
    references = [sent["transform"], sent["train"]["transform"]]
    assert [files[reference.removesuffix(":clean")] for reference in references] == [
        hook.read_bytes() for hook in hooks
    ]


def test_a_hooks_folder_that_is_only_named_like_a_library_does_not_hide_it_on_a_worker(tmp_path):
    write_lines(tmp_path / "yaml" / "__init__.py", [])
    hook = write_lines(tmp_path / "yaml" / "hook.py", ["import yaml", "parse = yaml.safe_load"])
    files = config_files(tiny("gs://b/c", "gs://b/r", f"data.transform={hook}:parse"))
    assert {path.partition("/")[0] for path in files} == {"config.yaml", "hooks"}
