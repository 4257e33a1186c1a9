"""Configs as people type them."""

import pytest

from mlm_tpu import UserError, load_config


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.arch=BERT", "bert"),
        ("model.arch=ModernBERT", "modernbert"),
        ("model.arch=Megatron BERT", "megatron-bert"),
        ("optimizer.name=AdamW", "adamw"),
        ("tokenizer.kind=WordPiece", "wordpiece"),
        ("data.format=JSONL", "jsonl"),
        ("batch.accumulate=Auto", "auto"),
        ("data.train=BERT", "BERT"),
        ("train.steps=10,000", 10_000),
        ("train.steps = 1,000,000 ", 1_000_000),
        ("seed=1,234", 1234),
        ("batch.buckets=[8,128]", [8, 128]),
        ("data.join= ", " "),
        ("data.join=. ", ". "),
        ("data.join= [SEP] ", " [SEP] "),
        ("data.join=[SEP]", "[SEP]"),
        ('data.join="\\n"', "\n"),
        ("data.join = -", "-"),
        ("data.join=", None),
        ("data.delimiter= ", " "),
        ("data.delimiter= ;", ";"),
        ("data.delimiter=\t", "\t"),
    ],
)
def test_an_override_means_what_its_author_meant(override, expected):
    assert load_config("demo", [override]).flat()[override.partition("=")[0].strip()] == expected


@pytest.mark.parametrize(
    "text",
    [
        "train:\n  steps: 1,000,000\n  log_every: 5",
        "train: {steps: 1,000,000, log_every: 5}",
        "train: {log_every: 5,steps: 1,000,000}",
        "train:\n\xa0\xa0steps:\xa01000000\n\xa0 log_every: 5",
    ],
)
def test_a_file_with_separators_or_no_break_spaces_reads_like_a_clean_one(load, text):
    settings = load(text, "data.train=a").train
    assert (settings.steps, settings.log_every) == (1_000_000, 5)


def test_a_no_break_space_in_a_value_stays(load):
    assert load('data:\n  train: a\xa0b\n  join: "\xa0"').flat(only_given=True)["data.join"] == "\xa0"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_with_a_byte_order_mark_is_read(tmp_path, encoding):
    (tmp_path / "my.yaml").write_text("data: {train: é.txt}", encoding=encoding)
    assert load_config(tmp_path / "my.yaml").data.train == "é.txt"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=10.000", "may be 10 or 10000"),
        ("train.steps=10,00", "cannot be '10,00'"),
        ("optimizer.lr=0,001", "cannot be '0,001'"),
        ("batch.buckets=[512, 1,024]", "Write 1024, not 1,024"),
        ("data.train=[{path: a.txt, path: b.txt}]", "path is set twice"),
        ("data={train: {path: a.txt, unit: line, unit: file}}", "unit is set twice"),
        ("model={layers: 1, layers: 2}", "model.layers is already set"),
        ("launch.env={A: b, A: c}", "A is set twice"),
    ],
)
def test_what_could_mean_two_things_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  train:\n  - path: a\n    path: b", "line 4: path is set twice"),
        ("```yaml\ndata: {train: a}\n```", "line 1: it has a Markdown fence"),
        ("data: {train: !include a}", "takes no YAML tags"),
        ("data:\n  train: *.txt", "quote a value that starts with"),
        ("seed: 1\ndata: {train: a\0}", "line 2: it has the control character U.0000"),
        ('data: {train: "a\\0"}', "NUL character"),
    ],
)
def test_a_refused_file_is_told_its_true_cause(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)
