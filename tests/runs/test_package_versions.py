import json

import flax
import jax

import mlm_tpu
from mlm_tpu.runs import versions
from mlm_tpu.runs.folder import RunFolder


def test_a_run_records_the_versions_that_trained_it(finished):
    [entry] = json.loads((finished() / "package_versions.json").read_text())
    assert entry["first_step"] == 1
    assert entry["versions"].items() >= {"jax": jax.__version__, "flax": flax.__version__}.items()
    assert entry["versions"]["mlm-tpu"] == mlm_tpu.__version__


def test_a_start_adds_an_entry_only_for_other_code_and_drops_those_of_lost_steps(tmp_path, monkeypatch):
    folder = RunFolder(str(tmp_path))
    for step, source in [(0, "a"), (10, "a"), (20, "b"), (30, "lost"), (30, "c")]:
        monkeypatch.setattr(versions, "_source_digest", lambda source=source: source)
        versions.record_versions(folder, step)
    entries = json.loads(folder.versions.read_text())
    assert [(entry["first_step"], entry["versions"]["source"]) for entry in entries] == [(1, "a"), (21, "b"), (31, "c")]
