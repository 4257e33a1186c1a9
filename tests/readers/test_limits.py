import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlm_tpu import UserError
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.readers import context, input_file, json_limits
from tests.support import ROOT, read

LIMITS = [name for name in vars(context) if name.startswith("MAX_")]


@pytest.mark.parametrize(
    ("limit", "name", "start", "unit", "end", "options"),
    [
        ("MAX_RECORD_CHARACTERS", "a.json", '["', "a", '"]', {}),
        ("MAX_RECORD_CHARACTERS", "a.json", '{"text": "', "a", '"}', {}),
        ("MAX_RECORD_CHARACTERS", "a.jsonl", '{"text": "', "a", '"}', {}),
        ("MAX_RECORD_LINES", "a.txt", "", "a\n", "", {"unit": "paragraph"}),
        ("MAX_RECORD_LINES", "a.txt", "", "a\n", "", {"unit": "file"}),
        ("MAX_RECORD_LINES", "a.fa", ">a\n", "A\n", "", {}),
        ("MAX_BLANK_LINES", "a.txt", "a\n", " \n", "", {}),
        ("MAX_CSV_ROW_CHARACTERS", "a.csv", "id,text\n1,", "a", "", {}),
        ("MAX_CSV_ROW_CHARACTERS", "a.csv", 'id,text\n1,"a', "\n", '"', {}),
        ("MAX_CSV_ROW_LINES", "a.csv", 'id,text\n1,"', "a\n", '"', {}),
        ("MAX_COLUMNS", "a.csv", "text", ",", "\na", {"header": 0, "column": 0}),
        ("MAX_COLUMNS", "a.csv", "id,text\n" + "1,a\n" * 300 + "1,a", ",", "", {}),
        ("MAX_JSON_VALUES", "a.json", '[{"text": "a", "n": [', "0,", "0]}]", {}),
        ("MAX_JSON_VALUES", "a.jsonl", '{"text": "a", "n": [', "0,", "0]}", {}),
        ("MAX_JSON_DIGITS", "a.json", "[", "1", "]", {}),
    ],
)
def test_a_record_is_read_below_a_limit_and_refused_above(
    tmp_path, monkeypatch, limit, name, start, unit, end, options
):
    monkeypatch.setattr(context, limit, 100)
    monkeypatch.setattr(input_file, "_BLOCK_CHARACTERS", 16)
    file = tmp_path / name
    file.write_text(start + unit * 60 + end)
    assert read(file, on_error="skip", **options)
    file.write_text(start + unit * 150 + end)
    with pytest.raises(UserError, match=rf"{name}, .* more than 100 "):
        read(file, on_error="skip", **options)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_deep_json_is_refused(tmp_path, name):
    file = tmp_path / name
    file.write_text('{"text": "a", "n": ' + "[" * 400 + "]" * 400 + "}")
    assert read(file) == ["a"]
    file.write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(UserError, match="more than 500 levels"):
        read(file)


def test_punctuation_in_a_cell_is_no_column(tmp_path, monkeypatch):
    monkeypatch.setattr(context, "MAX_COLUMNS", 10)
    text = "a, b; " * 20 + "c"
    (tmp_path / "a.csv").write_text(f'id,text\n1,"{text}"')
    (tmp_path / "a.tsv").write_text(f"id\ttext\n1\t{text}")
    assert read(tmp_path) == [text, text]


@given(texts=st.lists(st.text('"\\[{]}é,'), min_size=1), depth=st.integers(1, 8), size=st.integers(1, 9))
def test_nesting_is_counted_outside_strings_wherever_blocks_end(texts, depth, size):
    document = "[" * (depth - 1) + json.dumps(texts, ensure_ascii=False) + "]" * (depth - 1)
    blocks = [document[start : start + size] for start in range(0, len(document), size)]
    reading = context.ReadContext(ReadingOptions())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context, "MAX_JSON_DEPTH", depth)
        assert b"".join(json_limits.checked_blocks(blocks, 1, reading)) == document.encode()
        patch.setattr(context, "MAX_JSON_DEPTH", depth - 1)
        with pytest.raises(UserError, match="levels of nesting"):
            list(json_limits.checked_blocks(blocks, 1, reading))


@pytest.mark.parametrize("limit", LIMITS)
def test_the_manual_states_each_limit(limit):
    _, _, section = (ROOT / "docs" / "data.md").read_text().partition("## Limits")
    assert f" {getattr(context, limit):,} " in section.partition("\n## ")[0]
