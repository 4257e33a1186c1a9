"""What may change on resume is what docs/commands.md says."""

import pytest

from mlm_tpu import UserError
from mlm_tpu.commands.stages.inputs import read_inputs
from mlm_tpu.commands.stages.run_plan import plan_run
from mlm_tpu.config.keys import on_resume
from mlm_tpu.config.marks import OnResume
from mlm_tpu.config.schema import KEYS
from tests.support import sentences, tiny, write_lines


def keys_with(*rules):
    return {key for key in KEYS if on_resume(key) in rules}


def keys_in(*sections):
    return {key for key in KEYS if key.partition(".")[0] in sections}


def test_only_the_documented_keys_may_change():
    speed = {"batch.accumulate", "model.attention", "model.remat", "model.scan"}
    places = {"output_dir", "data.test", "data.cache_dir", "data.disk_limit_gb"}
    sections = keys_in("train", "evaluations", "mesh", "cluster", "launch") - {"train.best_metric", "train.branch_from"}
    # The phases that have begun are compared one by one, by these same rules.
    assert keys_with(OnResume.MAY_CHANGE) == sections | speed | places | {"phases"}
    assert keys_with(OnResume.CHANGES_WITH_WARNING) == keys_in("optimizer") - {"optimizer.name"}


def test_a_key_escapes_comparison_only_where_a_fingerprint_covers_it():
    reading = "format unit column join header delimiter encoding on_error transform max_records"
    labelled = "pair label label_separator split_column"
    data = {f"data.{key}" for key in ["train", "validation", *reading.split(), *labelled.split()]}
    code = {"objective.collate", "objective.extra_loss", "model.block", "model.block_args"}
    assert keys_with(OnResume.COMPARED_BY_CONTENT) == data | code | {"tokenizer.source"}


def test_a_file_that_changes_after_it_was_fingerprinted_stops_the_run(tmp_path):
    corpus = write_lines(tmp_path / "a.txt", sentences(50))
    config = tiny(corpus, tmp_path / "run")
    inputs = read_inputs(config)
    write_lines(corpus, sentences(60))
    with pytest.raises(UserError, match="changed while"):
        plan_run(inputs)
    assert inputs.fingerprints != read_inputs(config).fingerprints
