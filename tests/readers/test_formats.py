import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet
import pytest
from Bio import SeqIO
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mlm_tpu import UserError
from mlm_tpu.readers import context
from mlm_tpu.readers.input_file import zstd
from tests.support import read, sentences, shared_data

COMPRESSORS = {
    "": bytes,
    ".gz": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    ".zst": lambda data: zstd.compress(data[:9]) + zstd.compress(data[9:]),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}
TRICKY = ["NA", "null", "007", "1e5", "naïve 東京 😀", 'say "hi", twice; or\tnot', '"', "one\u2028line\x0cstill", "# x"]
LINE = st.sampled_from(TRICKY) | st.text('ab ,;"\t|é\\{>', max_size=12).map(lambda text: f"x{text}x")
CELL = LINE | st.builds("{}\n\n{}".format, LINE, LINE)
SAVED = {
    "compression": st.sampled_from(list(COMPRESSORS)),
    "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    "newline": st.sampled_from(["\n", "\r\n"]),
}
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def save(path, text, compression="", encoding="utf-8"):
    path = path.with_name(path.name + compression)
    path.write_bytes(COMPRESSORS[compression](text.encode(encoding) if isinstance(text, str) else text))
    return path


@in_one_folder
@given(records=st.lists(LINE, min_size=1), gap=st.sampled_from(["", " ", "\r"]), **SAVED)
def test_text_reads_back_by_line_paragraph_and_file(tmp_path, records, gap, newline, compression, encoding):
    file = save(tmp_path / "a.txt", f"{gap}{newline}".join(records), compression, encoding)
    assert read(file) == records
    file = save(tmp_path / "b.txt", (2 * newline).join(f"{r}{newline}{r}" for r in records), compression, encoding)
    assert read(file, unit="paragraph") == [f"{record}\n{record}" for record in records]
    assert read(file, unit="file") == ["\n\n".join(f"{record}\n{record}" for record in records)]


@settings(in_one_folder, max_examples=200)
@given(
    records=st.lists(CELL, min_size=1),
    name=st.sampled_from(["a.csv", "a.tsv"]),
    delimiter=st.sampled_from(",;\t|"),
    header=st.sampled_from([["text"], ["id", "Text "], ["", " TEXT", "label"]]),
    above=st.sampled_from([[], [["My corpus"], []], [['{"Run": "a, b", "n": 1}']]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    **SAVED,
)
def test_a_table_reads_back_however_it_was_saved(
    tmp_path, records, name, delimiter, header, above, quoting, newline, **saved
):
    written, rows = (
        io.StringIO(),
        [[text] if len(header) == 1 else [n, text, "k"][: len(header)] for n, text in enumerate(records)],
    )
    writer = csv.writer(written, delimiter=delimiter, quoting=quoting, lineterminator=newline)
    writer.writerows([*above, header, rows[0], [""] * len(header), [], *rows[1:]])
    assert read(save(tmp_path / name, written.getvalue(), **saved)) == records


@in_one_folder
@given(
    records=st.lists(CELL, min_size=1),
    shape=st.sampled_from(["lines", "objects", "strings", "nested", "columns", "indented"]),
    name=st.sampled_from(["a.json", "a"]),
    ascii=st.booleans(),
    **SAVED,
)
def test_json_reads_back_in_each_shape(tmp_path, records, shape, name, ascii, newline, **saved):
    objects = [{"id": n, "Text": text, "tags": ["a"]} for n, text in enumerate(records)]
    whole = {
        "objects": objects,
        "strings": records,
        "nested": {"v": 1, "data": objects},
        "columns": {"id": [1], "text": records},
    }
    values = [whole[shape]] if shape in whole else objects
    text = newline.join(
        json.dumps(value, ensure_ascii=ascii, indent=2 if shape == "indented" else None) for value in values
    )
    assert read(save(tmp_path / name, text, **saved)) == records


@in_one_folder
@given(records=st.lists(CELL, min_size=1), name=st.sampled_from(["a.parquet", "a"]), dictionary=st.booleans())
def test_parquet_reads_back(tmp_path, records, name, dictionary):
    column = pa.array([None, *records])
    table = pa.table({"vector": [[1]] * len(column), "text": column.dictionary_encode() if dictionary else column})
    pyarrow.parquet.write_table(table, tmp_path / name, row_group_size=3)
    assert read(tmp_path / name) == records


@in_one_folder
@given(
    records=st.lists(st.text("ACDEFGHIKLMNPQRSTVWYX", min_size=1, max_size=90), min_size=1),
    name=st.sampled_from(["a.fasta", "a", "a.txt"]),
    width=st.integers(1, 70),
    lower=st.booleans(),
    **SAVED,
)
def test_fasta_reads_back(tmp_path, records, name, width, lower, newline, **saved):
    lines = ["; made for a test"]
    for number, record in enumerate(records):
        written = f"-{record[:3]}..{record[3:]}*".lower() if lower else record
        lines += [f">p{number} naïve", *(written[n : n + width] for n in range(0, len(written), width)), ";end", ""]
    assert read(save(tmp_path / name, newline.join(lines), **saved)) == records


PROSE = ["Well, the otter came.", "Then it left", "One, two, three."]


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("a.csv", "\n".join(PROSE), {}, PROSE),
        ("a.csv", "\n".join(["text", *PROSE]), {}, PROSE),
        ("a", "\n".join(PROSE), {}, PROSE),
        ("a", "Well, yes\nWell, no\nOh, dear", {}, ["Well, yes", "Well, no", "Oh, dear"]),
        ("a.csv", "NA\nnull\n007", {}, ["NA", "null", "007"]),
        ("a.csv", "EVQLVESGGG\nQVQLQESGPG", {}, ["EVQLVESGGG", "QVQLQESGPG"]),
        ("a.csv", "p1,EVQLVESGGG\np2,QVQLQESGPG", {}, ["EVQLVESGGG", "QVQLQESGPG"]),
        ("a.csv", "doc1,Good day\ndoc2,It rained all day.", {"column": 1}, ["Good day", "It rained all day."]),
        ("a.csv", "Reviews,,\n,,\nno,stars,review\n1,5,It is good.\n2,1,It is bad.", {}, ["It is good.", "It is bad."]),
        ("a.csv", "sep=;\nid;text\n1;a,b", {}, ["a,b"]),
        ("a.csv", "Text\nid,text\n1,a\nid,text\n2,b", {}, ["a", "b"]),
        ("a.csv", "sequence,abstract\n1,It rained.\n2,It did not.", {}, ["It rained.", "It did not."]),
        ("a.csv", "x y\nz\n1:a\n2:b", {"header": 2, "delimiter": ":", "column": 1}, ["a", "b"]),
        ("a.csv", "id,text\n1,a", {"header": 0, "column": 1}, ["text", "a"]),
        ("a.csv", "H,L,n\nAA,CC,1", {"column": ["h", "l"]}, ["AA", "CC"]),
        ("a.csv", "c_h,c_l,n\nAA,CC,1\nDD,,2", {"column": "c_*", "join": "."}, ["AA.CC", "DD"]),
        ("a.tsv", 'id\ttext\n1\t"Go," he said\n2\t"open\n3\tb', {}, ['"Go," he said', '"open', "b"]),
        ("a", "id\ttext\n1\ta b", {}, ["a b"]),
        ("a.txt", "id;text\n1;a b", {"column": "text"}, ["a b"]),
        ("a.txt", "> quoted words\nand a reply", {}, ["> quoted words", "and a reply"]),
        ("a.jsonl", '{"text": 1.50}\n{"text": null}\n\n{"text": "007"}', {}, ["1.50", "007"]),
        ("a.csv", ",type,text\n0,text,Hello there\n1,image,A cat", {"column": "text"}, ["Hello there", "A cat"]),
        ("a.tsv", 'id\ttext\n1\t"Stop.\n2\tGo.\n3\tLeft."', {}, ['"Stop.', "Go.", 'Left."']),
        ("a.txt", ">a\nacgtACGT\n>b\nMKVLAAGIVG LLLA", {}, ["ACGTACGT", "MKVLAAGIVGLLLA"]),
        ("a.json", '{"content": "news", "data": [{"text": "It rained all day."}]}', {}, ["It rained all day."]),
        ("a.json", '{"d1": "One.", "d2": "A much longer one."}', {"column": "*"}, ["One.", "A much longer one."]),
        ("a.jsonl", '[\r{"text": "a"}]', {}, ["a"]),
        ("a.jsonl", '"a"\r"b"', {}, ["a", "b"]),
        ("a.txt", "ab\ncd".encode("utf-16-le"), {}, ["ab", "cd"]),
        ("a.txt", "café".encode("cp1252"), {"encoding": "cp1252"}, ["café"]),
    ],
)
def test_a_file_as_people_write_it_gives_its_records(tmp_path, name, text, options, expected):
    assert read(save(tmp_path / name, text), **options) == expected


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        (
            "a.csv",
            "id,question,answer\n1,Why is it so?,Because it is.",
            {},
            r"1 .'question'., 2 .'answer'.*\nSet data.column",
        ),
        ("a.csv", "text,sequence\na,b", {}, "several columns"),
        ("a.csv", "id,text\n1,a", {"column": "body"}, r"no column 'body', but 0 .'id'., 1 .'text'"),
        ("a.csv", "Summary\nIt rained all day.\nIt did not.", {}, r"may be a header or a record.\nSet data.header=1"),
        ("a.csv", "cat,dog\nred,blue", {"column": 0}, "may be a header"),
        ("a.csv", "However, the sun came out at noon.\nWell, it rained on all of us.", {}, "may be prose"),
        ("a.jsonl", '{"id": "chat-a", "messages": [{"say": "hi"}]}', {}, "several columns"),
        ("a.jsonl", '{"url": "a.org/x", "text": ["One", "Two"]}', {}, "not text"),
        ("a.json", '{"authors": ["Ann", "Bo"], "abstract": "It rained all day."}', {}, "is one object"),
        ("a.csv", "id,text\n", {}, "is empty"),
        ("a.txt", " \n\n", {}, "is empty"),
        ("a.txt", "a", {"encoding": "klingon"}, "klingon is unknown"),
        ("a.json", '[{"text": "a"}, {"text": "b', {"on_error": "skip"}, "not valid JSON"),
        ("a.parquet", b"PAR1\x15 and no more", {}, "not a valid Parquet"),
        ("a.csv", b"PK\x03\x04", {}, "spreadsheet"),
        ("a.gz", b"", {}, "cut short"),
    ],
)
def test_what_cannot_be_told_is_refused_with_the_key_to_set(tmp_path, name, text, options, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, text), **options)


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.txt", b"A\ncaf\xe9\nC", 2),
        ("a.csv", b"id,text\n1,A\n2,caf\xe9\n3,C", 3),
        ("a.csv", "id,text\n1,A\n2,b,c\n3,C", 3),
        ("a.csv", 'id,text\n1,A\n2,"never closed\n3,C', 3),
        ("a.jsonl", '{"text": "A"}\n{"text": \n{"text": "C"}', 2),
        ("a.jsonl", '{"text": "A"}\n{"other": "b"}\n{"text": "C"}', 2),
        ("a.jsonl", '{"text": "A"}\n{"text": ["b"]}\n{"text": "C"}', 2),
        ("a.jsonl", '{"text": "A"}\n{"text": "\\ud800"}\n{"text": "C"}', 2),
        ("a.fasta", ">a\nA\n>b\nMK\nM?K\nMK\n>c\nC", 5),
    ],
)
def test_a_bad_record_stops_with_its_line_or_alone_is_skipped(tmp_path, name, text, line):
    file = save(tmp_path / name, text)
    with pytest.raises(UserError, match=rf"{name}, line {line}: .*\n.*data.on_error=skip"):
        read(file)
    assert read(file, on_error="skip") == ["A", "C"]


@pytest.mark.parametrize("compression", [".gz", ".zst", ".bz2", ".xz"])
@pytest.mark.parametrize("lost", [1, 5000])
def test_a_truncated_archive_is_never_a_shorter_corpus(tmp_path, compression, lost):
    file = save(tmp_path / "a.txt", "\n".join(sentences(2000)), compression)
    file.write_bytes(file.read_bytes()[:-lost])
    with pytest.raises(UserError, match="cut short"):
        read(file, on_error="skip")


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [("a.txt", "a" * 99, {}), ("a.txt", "a\n" * 99, {"unit": "file"}), ("a.fa", ">a\n" + "AC\n" * 50, {})],
)
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name, text, options):
    monkeypatch.setattr(context, "MAX_RECORD_CHARACTERS", 80)
    with pytest.raises(UserError, match="line 1: a record has more than 80 characters"):
        read(save(tmp_path / name, text), **options)


def test_csv_spectrum_reads_as_its_expected_json():
    files = sorted(shared_data("formats/csv-spectrum/csvs").iterdir())
    assert files
    for file in files:
        rows = json.loads((file.parents[1] / "json" / f"{file.stem}.json").read_text())
        for index, name in enumerate(rows[0]):
            assert read(file, column=name) == read(file, column=index) == [row[name] for row in rows if row[name]]


def test_fasta_files_read_as_biopython_reads_them():
    files = [*shared_data("formats/fasta").iterdir(), *shared_data("protein").iterdir()]
    for file in (file for file in files if "LICENSE" not in file.name):
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt") as text:
            entries = SeqIO.parse(text, "fasta-blast" if "blast" in file.name else "fasta-pearson")
            assert read(file) == [str(entry.seq).upper().replace("-", "").rstrip("*") for entry in entries], file


def test_oas_units_read_as_pythons_csv_reads_them():
    files = sorted(shared_data("antibody").iterdir())
    assert files
    for file in files:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", newline="") as text:
            if file.suffix == ".gz":
                text.readline()
            cells = [
                c for row in csv.DictReader(text) for name, c in row.items() if name.startswith("sequence_alignment_aa")
            ]
        assert read(file, column="sequence_alignment_aa*") == cells
        with pytest.raises(UserError, match="several columns"):
            read(file)


@pytest.mark.parametrize(
    ("table", "records"),
    [
        ("text,label\n007,k\n1e5,k\n", ["007", "1e5"]),
        ("sequence,peptide\n100234,MKV\n100235,MKL\n", ["MKV", "MKL"]),
        ("sequence,peptide\n1,MKV\n", ["MKV"]),
    ],
)
def test_numbers_under_a_usual_name_give_way_to_text_but_not_to_a_constant_label(tmp_path, table, records):
    assert read(save(tmp_path / "a.csv", table)) == records
