"""Cutting a file into pieces, and reading a piece in chunks."""

import csv
import gzip
import io
import json
from collections import Counter
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mlm_tpu import UserError
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.readers import byte_ranges, context, input_file, pieces
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.pieces import cut_file, read_piece

BLANKS = ["", "", " ", "\t", "\u3000", "\x85", "\ufeff"]
WORDS = ["otter", " two words ", "é", "東京 😀", "\ufeffjoined", "a\x0cb\u2028c", "nul\0"]
ENDINGS = st.sampled_from(["\n", "\n", "\r\n", "\r"])
SIZES = st.fixed_dictionaries({"piece": st.integers(1, 50), "block": st.sampled_from([1, 12, 40, 1000])})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pieces")


@contextmanager
def small(piece=16, block=24):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_MIN_PIECE_BYTES", piece)
        patch.setattr(pieces, "_MIN_PARQUET_PIECE_BYTES", piece)
        patch.setattr(pieces, "_CHUNK_SIZE", block)
        patch.setattr(input_file, "_BLOCK_CHARACTERS", block)
        patch.setattr(byte_ranges, "_SEARCH_BYTES", block)
        yield


def corpus_of(file, data, **options):
    file.write_bytes(data.encode() if isinstance(data, str) else data)
    return Corpus("data.train", [file], ReadingOptions(**options))


def read_in_pieces(corpus):
    """Each record with its place, and the summed counts. Every piece has a context of its own, as on a cluster."""
    [file] = corpus.files
    records = []
    counts = Counter()
    for piece in cut_file(corpus, file):
        reading = ReadContext(corpus.options)
        for chunk in read_piece(corpus, piece, reading):
            places = [reading.where(place).removeprefix(f"{file}, ") for place in chunk.places]
            records += zip(chunk.records, places, strict=True)
        counts.update(reading.counts)
    return records, +counts


@st.composite
def texts_of(draw, lines):
    text = "".join(line + draw(ENDINGS) for line in draw(st.lists(st.sampled_from(lines), min_size=4, max_size=30)))
    return text.rstrip("\r\n") if draw(st.booleans()) else text


def numbered_lines(text):
    return [(f"line {number}", line.lstrip("\ufeff")) for number, line in enumerate(io.StringIO(text, None), 1)]


@given(text=texts_of(WORDS + BLANKS), header=st.sampled_from([0, 0, 1, 3]), sizes=SIZES)
@example(text="h\n" * 3 + "otter\n" * 9, header=3, sizes={"piece": 12, "block": 1})
def test_the_pieces_have_each_line_once(folder, text, header, sizes):
    lines = [(line.strip(), place) for place, line in numbered_lines(text)[header:] if "\0" not in line]
    records = [(line, place) for line, place in lines if line]
    counts = Counter(read=len(records), empty=len(lines) - len(records), skipped=text.count("\0"))
    with small(**sizes):
        corpus = corpus_of(folder / "a.txt", text, header=header, on_error="skip", encoding="utf-8")
        assert read_in_pieces(corpus) == (records, +counts)


@given(text=texts_of(WORDS[:-1] + BLANKS), sizes=SIZES)
def test_the_pieces_have_each_paragraph_once(folder, text, sizes):
    paragraphs = {}
    start = None
    for place, line in numbered_lines(text):
        start = (start or place) if line.strip() else None
        if start:
            paragraphs[start] = paragraphs.get(start, "") + line
    with small(**sizes):
        records, _ = read_in_pieces(corpus_of(folder / "a.txt", text, unit="paragraph"))
    assert records == [(paragraph.strip(), place) for place, paragraph in paragraphs.items()]


@given(text=texts_of([">a é", ">b", ">b", " >c", "MKV", "MKV", "LA", "ac-g*", "M?", "; x>", ""]), sizes=SIZES)
def test_the_pieces_have_each_fasta_entry_once(folder, text, sizes):
    entries = []
    for place, line in numbered_lines(text):
        if line.strip().startswith(">"):
            entries.append([place, ""])
        elif entries and not line.startswith(";"):
            entries[-1][1] += line.strip()
    good = [(place, sequence) for place, sequence in entries if "?" not in sequence]
    with small(**sizes):
        records, counts = read_in_pieces(corpus_of(folder / "a.fa", text, on_error="skip"))
    assert records == [(sequence.upper().replace("-", "").rstrip("*"), place) for place, sequence in good if sequence]
    assert counts["skipped"] == len(entries) - len(good)
    assert counts["empty"] == sum(not sequence for _, sequence in good)
    assert counts["fasta_gaps"] == sum(sequence.count("-") for _, sequence in good)


@given(text=texts_of(['{"text": "é"}', '{"text": null}', '{"body": "b"}', '"c"', "{", "", " "]), sizes=SIZES)
def test_every_piece_of_json_lines_reads_the_column_that_the_first_lines_have(folder, text, sizes):
    text = '{"text": "é"}\n' * 100 + "\n".join([text] * 3)
    lines = [(line.strip(), place) for place, line in numbered_lines(text)]
    records = [("é", place) for line, place in lines if "é" in line]
    empty = sum(line in ("", '{"text": null}') for line, _ in lines)
    counts = Counter(read=len(records), empty=empty, skipped=len(lines) - len(records) - empty)
    with small(sizes["piece"] + 300, sizes["block"] + 100):
        assert read_in_pieces(corpus_of(folder / "a.jsonl", text, on_error="skip")) == (records, +counts)


@given(cells=st.lists(st.sampled_from(["a b", "c", "d", "", "x,y", "1,a\n2,b", '"\r\n']), max_size=30), sizes=SIZES)
def test_a_quoted_line_break_in_csv_never_ends_a_record(folder, cells, sizes):
    text = io.StringIO()
    csv.writer(text).writerows([("id", "text"), *enumerate(cells)])
    with small(**sizes):
        records, _ = read_in_pieces(corpus_of(folder / "a.csv", text.getvalue()))
    assert [record for record, _ in records] == [cell.strip() for cell in cells if cell]


def parquet_bytes(table, rows_per_group):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(table), stream, row_group_size=rows_per_group)
    return stream.getvalue()


@pytest.mark.parametrize("rows_per_group", [1, 7, 20])
def test_parquet_is_cut_between_row_groups(folder, rows_per_group):
    cells = [f"cell {number}" if number % 5 else None for number in range(1, 51)]
    corpus = corpus_of(folder / "a.parquet", parquet_bytes({"text": cells}, rows_per_group))
    with small(piece=200):
        assert 1 < len(cut_file(corpus, corpus.files[0])) <= -(-50 // rows_per_group)
        records, counts = read_in_pieces(corpus)
    assert records == [(cell, cell.replace("cell", "row")) for cell in cells if cell]
    assert counts == {"read": 40, "empty": 10}


@pytest.mark.parametrize(
    ("name", "record", "bad", "options"),
    [
        ("a.txt", b" good\r\n\r\n", b"caf\xe9\n", {}),
        ("a.txt", b"good\r\r", b"caf\xe9\n", {"unit": "paragraph"}),
        ("a.jsonl", b'{"text": "a"}\n' * 2, b'{"other": "a"}\n', {}),
        ("a.fa", b">a\nMKV\n", b"M?\n", {}),
    ],
)
def test_an_error_in_a_later_piece_names_the_line_of_the_file(folder, name, record, bad, options):
    corpus = corpus_of(folder / name, record * 150 + bad + record * 9, **options)
    with small(piece=200):
        assert len(cut_file(corpus, corpus.files[0])) > 4
        with pytest.raises(UserError, match=f"{name}, line 301: "):
            read_in_pieces(corpus)


@pytest.mark.parametrize("blank", ["", " ", "\u3000"])
def test_blank_lines_are_held_to_their_limit_across_pieces(folder, monkeypatch, blank):
    monkeypatch.setattr(context, "MAX_BLANK_LINES", 100)
    with small():
        assert read_in_pieces(corpus_of(folder / "a.txt", "a\n" * 20 + f"{blank}\n" * 100 + "b"))[1]["empty"] == 100
        with pytest.raises(UserError, match="line 21: more than 100 blank lines"):
            read_in_pieces(corpus_of(folder / "a.txt", "a\n" * 20 + f"{blank}\n" * 101 + "b"))


LINES = "".join(f"line {number}\n" for number in range(200))


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a.txt", LINES.encode("utf-16"), {}),
        ("a.txt", LINES, {"encoding": "shift_jis"}),
        ("a.txt", gzip.compress(LINES.encode()), {}),
        ("a.txt", LINES, {"unit": "file"}),
        ("a.txt", LINES, {"header": 20}),
        ("a.txt", LINES, {"max_records": 1000}),
        ("a.csv", LINES, {}),
        ("a.jsonl", json.dumps([{"text": "a"}] * 20, indent=1), {}),
    ],
    ids=["utf-16", "shift_jis", "gzip", "unit", "header", "max_records", "csv", "json"],
)
def test_a_file_that_cannot_be_cut_safely_stays_whole(folder, name, data, options):
    corpus = corpus_of(folder / name, data, **options)
    with small():
        assert cut_file(corpus, folder / name) == [pieces.Piece(folder / name, 0, (folder / name).stat().st_size)]


@pytest.mark.parametrize(
    ("name", "size"), [("small.txt", 4 << 20), ("small.parquet", 64 << 20), ("large.txt.gz", 1 << 30)]
)
def test_a_small_or_compressed_file_is_not_opened_to_be_cut(folder, name, size):
    corpus = corpus_of(folder / name, "")
    corpus.snapshots[folder / name].size = size
    (folder / name).unlink()
    assert [piece.size for piece in cut_file(corpus, folder / name)] == [size]


@pytest.mark.parametrize(("size", "mebibytes"), [(10 << 20, 4), (1 << 30, 32), (64 << 30, 128)])
def test_the_size_of_pieces_is_that_of_the_stores_format(folder, size, mebibytes):
    corpus = corpus_of(folder / "a.txt", LINES)
    corpus.snapshots[folder / "a.txt"].size = size
    assert [piece.start for piece in cut_file(corpus, folder / "a.txt")] == list(range(0, size, mebibytes << 20))


def test_reading_stops_at_max_records_before_a_later_line_is_counted_or_refused(folder):
    corpus = corpus_of(folder / "a.txt", b"a\n\nb\n\nc\ncaf\xe9\n", max_records=2)
    assert read_in_pieces(corpus) == ([("a", "line 1"), ("b", "line 3")], {"read": 2, "empty": 1})


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.parquet"])
def test_progress_follows_the_records_to_the_end_of_each_piece(folder, name):
    cells = [f"{number:099}" for number in range(8000)]
    data = parquet_bytes({"text": cells}, 4000) if name == "a.parquet" else "\n".join(["text", *cells])
    corpus = corpus_of(folder / name, data, header=1)
    with small(piece=len(data) // 2 - 1000, block=20_000):
        piece = max(cut_file(corpus, folder / name)[:2], key=lambda piece: piece.start)
        chunks = list(read_piece(corpus, piece, ReadContext(corpus.options)))
    assert len(chunks) > 3
    total = sum(len(chunk.records) for chunk in chunks)
    done = 0
    for chunk in chunks:
        done += len(chunk.records)
        assert done / total - 0.01 < chunk.bytes_read / piece.size < done / total + 0.3
    assert chunks[-1].bytes_read == piece.size


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_each_record_of_a_row_has_the_rows_holdout_group(folder, name):
    table = {"donor": ["x", "y"] * 20, "heavy": ["EVQ", ""] * 20, "light": ["DIQ", "QSV"] * 20}
    data = parquet_bytes(table, 100) if name == "a.parquet" else "donor,heavy,light\n" + "x,EVQ,DIQ\ny,,QSV\n" * 20
    corpus = corpus_of(folder / name, data, column=("heavy", "light"), holdout_by="donor")
    with small():
        [piece] = cut_file(corpus, folder / name)
        chunks = list(read_piece(corpus, piece, ReadContext(corpus.options)))
    found = [pair for chunk in chunks for pair in zip(chunk.records, chunk.labels, strict=True)]
    assert found == [("EVQ", "x"), ("DIQ", "x"), ("QSV", "y")] * 20
