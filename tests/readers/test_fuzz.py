"""Whatever a file holds, a reader gives records or a UserError. FUZZ_EXAMPLES=5000 makes a longer search."""

import gzip
import io
import json
import os
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mlm_tpu import UserError
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.readers.checks import check_corpus
from mlm_tpu.readers.corpus import Corpus

fuzzing = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")), suppress_health_check=list(HealthCheck), print_blob=False
)

ROWS = [{"id": n, "text": f"The otter swam {n} miles.", "doc": {"text": "é", "tags": ["a"]}} for n in range(3)]


def table_bytes(write):
    stream = io.BytesIO()
    write(pa.Table.from_pylist(ROWS), stream)
    return stream.getvalue()


def write_arrow(new_writer):
    def write(table, stream):
        with new_writer(stream, table.schema) as writer:
            writer.write_table(table)

    return write


SOUND = {
    "a.txt": b"One line.\n\nAnother, with <b>a tag</b>.\n",
    "a.csv": b'"{""Run"": 1}"\nid,text,2500\n1,"One, two",0.5\n2,"Three\nfour",0.25\n',
    "a.tsv": b"id\ttext\n1\tOne two\n2\tThree\n",
    "a.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "a.json": json.dumps({"version": 1.5, "data": ROWS}).encode(),
    "a.fasta": b">a one\nMKV-LA\nGG*\n>b\nacgt\n",
    "a.parquet": table_bytes(lambda table, stream: pyarrow.parquet.write_table(table, stream, compression="none")),
    "a.arrow": table_bytes(write_arrow(pa.ipc.new_file)),
    "stream.arrow": table_bytes(write_arrow(pa.ipc.new_stream)),
    "a.csv.gz": gzip.compress(b"id,text\n1,One two\n", mtime=0),
}
WORDS = ["text", "id", "doc", "item", "sep=", "null", "0", "2500", "1e9999999999999999999", "\\ud800", "\\u0000", '""']
PIECE = st.sampled_from([*',;\t|"\n\r{}[]:\\>#. \0é\ufeff', *WORDS, "```", "a b c", "MKV"]).map(str.encode)
BYTES = PIECE | st.binary(min_size=1, max_size=4)
EDITS = st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, None, 5, 10_000]), BYTES), max_size=4)
KEYS = st.sampled_from(["", "text", "doc", "item", "a.b", "2500"])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(KEYS, values, max_size=3),
    max_leaves=8,
)
CHOICES = {
    "format": ["text", "csv", "tsv", "json", "jsonl", "parquet", "arrow", "fasta"],
    "unit": ["line", "paragraph", "file"],
    "column": ["text", "doc.text", "doc", "*", "doc.*", "", 0, 1, 2500, ("id", "text")],
    "join": [" "],
    "header": [0, 1, 2, 300],
    "delimiter": [",", "\t", " ", "\\", "\0"],
    "encoding": ["utf-16", "utf-16-be", "utf-32", "cp1252", "shift_jis", "utf-7", "idna", "unicode_escape"],
    "on_error": ["skip"],
    "holdout_by": ["id", "file", "0", "doc.text", "Run"],
    "max_records": [1],
}
OPTIONS = st.lists(st.sampled_from([(key, value) for key in CHOICES for value in CHOICES[key]]), max_size=3).map(dict)


def edited(data, edits):
    for share, removed, inserted in edits:
        start = int(share * len(data))
        data = data[:start] + inserted + data[start + (len(inserted) if removed is None else removed) :]
    return data


def assert_read_or_refused(file, data, options):
    file.write_bytes(data)
    corpus = Corpus("data.train", [file], ReadingOptions(**options))
    with suppress(UserError):
        assert all(isinstance(warning, str) for warning in check_corpus(corpus))
    with suppress(UserError):
        assert all(record.encode() and record == record.strip() for record in corpus.records())


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("name", SOUND)
@fuzzing
@given(edits=EDITS, options=OPTIONS)
def test_a_damaged_file_is_read_or_refused(tmp_path, name, edits, options):
    assert_read_or_refused(tmp_path / name, edited(SOUND[name], edits), options)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("name", ["a", "a.txt", "a.csv", "a.json", "a.fasta"])
@fuzzing
@given(pieces=st.lists(PIECE, max_size=30), options=OPTIONS)
def test_any_text_is_read_or_refused(tmp_path, name, pieces, options):
    assert_read_or_refused(tmp_path / name, b"".join(pieces), options)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@fuzzing
@given(values=st.lists(JSON_VALUES, min_size=1, max_size=3), options=OPTIONS)
def test_any_json_is_read_or_refused(tmp_path, name, values, options):
    assert_read_or_refused(tmp_path / name, "\n".join(map(json.dumps, values)).encode(), options)
