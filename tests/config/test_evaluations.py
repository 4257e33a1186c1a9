import pytest

from mlm_tpu import UserError, load_config
from mlm_tpu.config.keys import as_yaml
from mlm_tpu.tpu.reachability import require_reachable

ALL_KINDS = """\
data: {train: corpus.txt}
evaluations:
  - {name: blimp, kind: minimal_pairs, path: blimp/*.jsonl, column: sentence_good, pair: sentence_bad}
  - {name: blat, kind: variants, path: blat.csv, wild_type: wt.fasta, column: mutant, label: "2500"}
  - {name: sts, kind: similarity, path: sts.csv, header: 0, column: 0, pair: 1, label: 2}
  - {name: intents, kind: linear_probe, train: train.csv, path: test.csv, column: text, label: category}
"""
PROBE = "name: b, kind: linear_probe, path: a.csv, label: y"
PAIRS = "name: b, kind: minimal_pairs, column: good, pair: bad"


def test_every_kind_loads_and_is_stored_as_it_was_given(load):
    config = load(ALL_KINDS)
    assert [entry.name for entry in config.evaluations] == ["blimp", "blat", "sts", "intents"]
    assert load(as_yaml(config)).evaluations == config.evaluations
    assert load(ALL_KINDS, "evaluations=").evaluations == ()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (f"{PAIRS}, pth: a", r"\(b\), unknown key pth.\nThe nearest known one is path"),
        (PAIRS, "path is not set"),
        ("name: b, kind: blimp, path: a", "kind cannot be 'blimp'.\nExpected: 'minimal_pairs', 'variants'"),
        (f"{PAIRS}, path: a, label: y", "label would have no effect, because kind is minimal_pairs"),
        (f"{PAIRS}, path: {{path: a, label: y}}", "label would have no effect"),
        (f"{PAIRS}, path: {{path: a, weight: 2}}", "weight would have no effect"),
        (f"{PAIRS}, path: {{path: a, colum: x}}", "unknown key colum in a source of path"),
        (f"{PAIRS}, path: a, offset: 0", "offset would have no effect"),
        (f"{PAIRS}, path: a, max_records: 0", "max_records cannot be '0'"),
        (f"{PAIRS}, path: a, transform: clean", 'transform cannot be .clean..\nExpected: "file.py:function"'),
        (f"{PAIRS}, path: a, encoding: klingon", "encoding: klingon is unknown"),
        ("name: b, kind: variants, path: a, label: y", "wild_type is not set"),
        ("name: b, kind: similarity, path: a, column: 0, pair: 1, label: [2, 3]", "label names several columns"),
        (PROBE, "the probe has no rows to be fitted on"),
        (f"{PROBE}, train: b.csv, split_column: set", "train and split_column are both set"),
        ("name: test, kind: minimal_pairs, path: a, column: 0, pair: 1", "test is the name of a split"),
    ],
)
def test_a_mistake_in_an_entry_is_explained_with_its_place(load, entry, message):
    sound = "{name: a, kind: minimal_pairs, path: a, column: 0, pair: 1}"
    with pytest.raises(UserError, match=f"my.yaml, line 2: in entry 2 of evaluations.*{message}"):
        load(f"seed: 1\nevaluations: [{sound}, {{{entry}}}]")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("blimp", "evaluations is not a list"),
        (f"{{{PAIRS}, path: a}}", "evaluations is not a list"),
        ("[blimp]", "entry 1 of evaluations is not a mapping"),
        (f"[{{{PAIRS}, path: a}}, {{{PAIRS}, path: b}}]", "2 evaluations have the name b"),
    ],
)
def test_a_mistake_in_the_list_is_explained(value, message):
    with pytest.raises(UserError, match=f"In the override evaluations: {message}"):
        load_config("demo", [f"evaluations={value}"])


def test_a_transform_is_found_beside_the_config(load, tmp_path):
    (tmp_path / "my.py").touch()
    config = load(f"evaluations: [{{{PAIRS}, transform: 'my.py:a', path: [a, {{path: b, transform: 'my.py:b'}}]}}]")
    [entry] = config.evaluations
    found = [entry.options(source).transform for source in entry.sources("path")]
    assert found == [f"{tmp_path}/my.py:a", f"{tmp_path}/my.py:b"]


def test_a_slice_is_not_launched_with_files_that_its_workers_lack(load):
    entry = "{name: blat, kind: variants, path: gs://b/blat.csv, wild_type: wt.fasta, label: y}"
    with pytest.raises(UserError, match=r"evaluation blat is wt\.fasta, which the TPU workers cannot reach"):
        require_reachable(load(f"output_dir: gs://b/run\nevaluations: [{entry}]"))
