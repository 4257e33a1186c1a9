"""Data that was tokenized before it was saved."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from mlm_tpu import UserError
from mlm_tpu.commands import predict_input
from mlm_tpu.commands.stages.inputs import read_inputs
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.pieces import cut_file, read_piece
from mlm_tpu.store.building.token_ids import check_token_ids
from tests.support import read, sentences, tiny, write_lines

NAMES = ["a.jsonl", "a.json", "a.parquet", "a.arrow"]
IDS = [[20, 21, 22], [23], [24, 25]]


def save(file, columns):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    if file.suffix == ".jsonl":
        write_lines(file, map(json.dumps, rows))
    elif file.suffix == ".json":
        file.write_text(json.dumps(rows))
    elif file.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.table(columns), file)
    else:
        with pa.ipc.new_stream(file, pa.table(columns).schema) as writer:
            writer.write_table(pa.table(columns))
    return file


def stored(file, tokenizer, **options):
    """The ids that go into the store for each record, and the counts."""
    corpus = Corpus("data.train", [file], ReadingOptions(**options))
    context = ReadContext(corpus.options)
    [piece] = cut_file(corpus, file)
    [chunk] = read_piece(corpus, piece, context)
    ids, lengths = check_token_ids(chunk, tokenizer, context)
    return [record.tolist() for record in np.split(ids, np.cumsum(lengths)[:-1])], context.counts


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("arch", ["bert", "t5"])
def test_padded_output_of_transformers_gives_the_tokens_of_its_text(tmp_path, tokenizers, arch, name):
    texts = [*sentences(20), "The 東 otter"]
    encoded = tokenizers[arch].for_transformers()(texts, padding=True)
    columns = {"attention_mask": encoded["attention_mask"], "labels": encoded["attention_mask"]}
    file = save(tmp_path / name, columns | {"input_ids": encoded["input_ids"], "id": ["doc-1"] * len(texts)})
    records, counts = stored(file, tokenizers[arch])
    assert records == tokenizers[arch].encode(texts)
    assert counts["special_tokens"] == np.size(encoded["input_ids"]) - sum(map(len, records))
    assert read(file) == encoded["input_ids"]


def test_a_special_token_inside_a_record_is_removed(tmp_path, tokenizers):
    pair = tokenizers["t5"].for_transformers()("The otter", "One moth")["input_ids"]
    first, second = tokenizers["t5"].encode(["The otter", "One moth"])
    assert stored(save(tmp_path / "a.jsonl", {"input_ids": [pair]}), tokenizers["t5"])[0] == [first + second]


@pytest.mark.parametrize(("name", "place"), [("a.jsonl", "line 2"), ("a.json", "item 2"), ("a.parquet", "row 2")])
@pytest.mark.parametrize("bad_id", [-100, "size", 2**32 + 20, "mask", None])
def test_a_bad_id_stops_with_its_place_or_alone_is_skipped(tmp_path, tokenizers, name, place, bad_id):
    tokenizer = tokenizers["bert"]
    token_id = {"size": tokenizer.size, "mask": tokenizer.vocabulary["[MASK]"]}.get(bad_id, bad_id)
    cause = {"mask": "masked already", None: "not a list of token ids"}.get(
        bad_id, f"id {token_id} is not in the tokenizer's vocabulary of {tokenizer.size}"
    )
    file = save(tmp_path / name, {"input_ids": [[20], [21, token_id, token_id], None, [], [22]]})
    with pytest.raises(UserError, match=f"{name}, {place}: .*{cause}"):
        stored(file, tokenizer)
    records, counts = stored(file, tokenizer, on_error="skip")
    assert list(filter(None, records)) == [[20], [22]]
    assert (counts["skipped"], counts["empty"]) == (1, 2)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.jsonl", "\n".join(map(str, IDS)), {}),
        ("a.json", str(IDS), {}),
        ("a.json", json.dumps({"attention_mask": [[1, 1, 1], [1], [1, 1]], "input_ids": IDS}), {}),
        ("a.json", json.dumps([{"doc": {"x": ids}} for ids in IDS]), {"column": "doc.x"}),
    ],
)
def test_json_of_other_shapes_holds_token_ids_too(tmp_path, name, text, options):
    assert read(write_lines(tmp_path / name, [text]), **options) == IDS


@pytest.mark.parametrize("data_type", [pa.list_(pa.uint16()), pa.large_list(pa.int32()), pa.list_(pa.int64(), 2)])
def test_every_arrow_list_of_integers_holds_token_ids(tmp_path, data_type):
    ids = [[number, number + 1] for number in range(1500)]  # more than one batch
    assert read(save(tmp_path / "a.arrow", {"input_ids": pa.array(ids, data_type)})) == ids


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_text_is_preferred_to_token_ids_unless_they_are_asked_for(tmp_path, name):
    file = save(tmp_path / name, {"input_ids": IDS, "text": sentences(3)})
    assert read(file) == sentences(3)
    assert read(file, column="input_ids") == IDS


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"input_ids": IDS, "article": sentences(3)}, {}, "several columns"),
        ({"labels": IDS}, {}, "not text"),
        ({"input_ids": IDS, "attention_mask": IDS}, {"column": "attention_mask"}, "not text"),
        ({"input_ids": IDS, "labels": IDS}, {"column": "*"}, "not text"),
        ({"input_ids": [[20.0, 21.0]]}, {}, "not text.\nSave token ids as lists of integers"),
        ({"input_ids": [["1 2"]]}, {}, "not text"),
    ],
)
def test_other_lists_are_not_taken_for_token_ids(tmp_path, name, columns, options, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, columns), **options)


def test_what_needs_text_refuses_token_ids(tmp_path):
    file = save(tmp_path / "a.jsonl", {"input_ids": IDS})
    with pytest.raises(UserError, match=r"holds token ids.*\nSet tokenizer.source"):
        read_inputs(tiny(file, tmp_path / "run"))
    with pytest.raises(UserError, match=r"holds token ids, but data.transform"):
        read(file, transform="html:unescape")
    corpus = predict_input.open_corpus(str(file), [])
    with pytest.raises(UserError, match="not text"):
        list(predict_input.read_records(corpus, ReadContext(corpus.options), None))
