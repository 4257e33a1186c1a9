"""The right column, or a question."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest

from mlm_tpu import UserError
from tests.support import read, sentences, shared_data, write_lines

TEXTS = sentences(6)
JSON_LINES = [json.dumps({"text": text}) for text in TEXTS]


def table(header, row):
    return [header, *(row.format(n=n, text=text) for n, text in enumerate(TEXTS))]


@pytest.mark.parametrize(
    ("name", "lines", "message", "overruling"),
    [
        (
            "a.csv",
            table("document,passage", "report {n}.pdf,{text}"),
            "'document'.*file names.*'passage'",
            {"column": 0},
        ),
        ("a.csv", table("url,tweet", "https://a.org/" + "x" * 60 + "{n},hi {n}"), "URLs.*'tweet'", {"column": "url"}),
        ("a.csv", table("document,passage", "doc-{n}7,{text}"), "holds ids", {"column": "document"}),
        ("a.csv", table("content,passage", "news article,{text}"), "the same value", {"column": "content"}),
        ("a.csv", ["content,passage", *2 * table("", "news,{text}")[1:], "sport,A b"], "few labels", {"column": 0}),
        ("a.csv", ["text,title", *2 * table("", "[deleted],{text}")[1:], "[removed],A"], "few labels", {"column": 0}),
        ("a.csv", table("image,caption", "iVBORw0KGgo" * 90 + "{n}=,{text}"), "base64", {"column": 0}),
        ("a.tsv", table("id\ttext", '{n}\t{{"a": "{text}"}}'), "raw JSON", {"column": "text"}),
        ("a.txt", JSON_LINES, "raw JSON", {"format": "text"}),
        ("a.txt", json.dumps([{"text": text} for text in TEXTS], indent=2).split("\n"), "raw JSON", {"format": "text"}),
        ("a.txt", table("id\ttext", "{n}\t{text}"), "table with a header", {"format": "text"}),
        ("a.txt", [f"/data/part/{n}" for n in range(4)], "file names", {"format": "text"}),
        ("a.csv", table("mutant,0,2500", "H2{n}C,0.{n},-0.4"), "may be a header", {"header": 0}),
        ("a.csv", table("0,1", "{n},{text}"), "may be a header", {"header": 0}),
        ("a.csv", table("No.,What did you see on the day?", "{n},{text}"), "may be a header", {"header": 0}),
        ("a.csv", table("name,2019,2020", "tree,{n},7"), "may be a header", {"header": 0}),
    ],
)
def test_what_is_not_text_is_refused_until_the_key_that_the_refusal_names_is_set(
    tmp_path, name, lines, message, overruling
):
    file = write_lines(tmp_path / name, lines)
    [key] = overruling
    with pytest.raises(UserError, match=rf"{message}.*\n.*data.{key}"):
        read(file)
    assert len(read(file, **overruling)) >= len(lines) - 1


@pytest.mark.parametrize(
    ("name", "lines", "options", "warning"),
    [
        ("wiki_00", ['<doc id="1" title="A">', *sentences(200), "</doc>"], {}, "markup"),
        ("p.html", ["<html><body>", *TEXTS, "</body></html>"], {"unit": "file"}, "markup"),
        ("a.csv", table("id,body", "{n},<p>{text}</p>"), {}, "markup"),
        ("a.csv", table("url,text", "http://a.org/{n},{text}"), {"column": ["url", "text"]}, "'url') holds URLs"),
        ("a.txt", table("label\treview", "{n}\t{text}"), {}, "looks like a table"),
        ("a.txt", table("label\treview", '{n}\t "{text}'), {}, "looks like a table"),
        ("a.txt", ["sequence", "MKV", "MKL"], {}, "may be a header"),
        ("a.json", [json.dumps(TEXTS)], {"join": "-"}, "data.join has no effect"),
    ],
)
def test_what_is_doubtful_is_read_with_a_warning(tmp_path, capsys, name, lines, options, warning):
    assert read(write_lines(tmp_path / name, lines), **options)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    "lines",
    [
        [*TEXTS, "Write <b>bold</b>", "https://a.org/x", '{"a": 1}', "setup.py"],
        ["= Title =", "The <unk> of <unk> , <unk> and <unk>", "<unk> swam"],
        ["int main() {", "  vector<int> a;", "  if (a < b) {", "  }", "}"],
        ["CC(=O)Oc1ccccc1", "C1=CC=CC=C1", "CCO"],
    ],
)
def test_ordinary_text_is_read_without_a_word(tmp_path, capsys, lines):
    assert read(write_lines(tmp_path / "a.txt", lines)) == [line.strip() for line in lines]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "options"),
    [("text/wiki.test.raw", {}), ("protein", {}), ("antibody", {"column": "sequence_alignment_aa*"})],
)
def test_real_corpora_are_read_without_a_word(capsys, name, options):
    assert read(shared_data(name), **options)
    assert capsys.readouterr().err == ""


def test_a_short_first_record_with_a_label_is_no_header(tmp_path):
    lines = ["1,Good one", *(f"{number % 2},{text}" for number, text in enumerate(TEXTS))]
    assert read(write_lines(tmp_path / "a.csv", lines)) == ["Good one", *TEXTS]


def test_a_transform_that_makes_text_of_json_is_no_mistake(tmp_path):
    hook = write_lines(tmp_path / "h.py", ["import json", "def f(line): return json.loads(line)['text']"])
    assert read(write_lines(tmp_path / "a.txt", JSON_LINES), transform=f"{hook}:f") == TEXTS


def test_the_files_of_a_source_agree_on_their_column(tmp_path):
    write_lines(tmp_path / "a.csv", table("title,Text", "T,{text}"))
    write_lines(tmp_path / "b.jsonl", JSON_LINES)
    assert read(tmp_path) == 2 * TEXTS
    write_lines(tmp_path / "c.csv", table("id,title", "{n},{text}"))
    with pytest.raises(UserError, match=r"do not share a column.*a.csv gives 1 .'Text'.*c.csv gives 1 .'title'"):
        read(tmp_path)


def test_a_number_does_not_mix_reordered_columns(tmp_path):
    write_lines(tmp_path / "a.csv", table("title,text", "T,{text}"))
    write_lines(tmp_path / "b.csv", table("text,title", "{text},T"))
    with pytest.raises(UserError, match="do not share a column"):
        read(tmp_path, column=1)


@pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "saved"])
def test_a_nested_field_is_chosen_unless_a_column_has_its_name(tmp_path, form):
    rows = [{"doc": {"text": text, "in": {"n": "x"}, "t": "inner"}, "doc.t": "outer"} for text in TEXTS]
    rows.append({"doc": None, "doc.t": ""})
    path = tmp_path / f"a.{form}"
    if form == "saved":
        datasets.Dataset.from_list(rows).save_to_disk(path)
    elif form == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    else:
        write_lines(path, map(json.dumps, rows if form == "jsonl" else [{"v": 1, "data": rows}]))
    assert read(path, column="doc.text") == TEXTS
    assert read(path, column=["doc.in.n", "doc.t"], join="-") == ["x-outer"] * len(TEXTS)
    with pytest.raises(UserError, match=r"not text.\n.*such as .*doc.text"):
        read(path, column="doc")


def test_a_number_past_the_last_column_is_a_name(tmp_path):
    file = write_lines(tmp_path / "a.csv", ["mutant,0,2500", "H24C,0.1,-0.4", "H24D,0.2,-0.5"])
    assert read(file, column=2500) == ["-0.4", "-0.5"]
    assert read(file, column=0, header=1) == ["H24C", "H24D"]
    assert read(write_lines(tmp_path / "a.jsonl", ['{"a": "b", "2500": "c"}']), column=2500) == ["c"]


def test_a_real_header_of_numbers_is_no_record():
    file = shared_data("labelled/blat_ecolx/BLAT_ECOLX_Ranganathan2015.csv")
    with pytest.raises(UserError, match=r"data\.header=1"):
        read(file)
    assert len(read(file, header=1)) == len(read(file, column=2500)) == len(file.read_text().splitlines()) - 1


def test_parquet_columns_of_one_name_are_chosen_by_number(tmp_path):
    file = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pa.Table.from_arrays([pa.array(["a"]), pa.array(["b"])], ["text", "text"]), file)
    assert read(file, column=[1, 0]) == ["b", "a"]
    with pytest.raises(UserError, match="several columns named"):
        read(file, column="text")


def test_a_json_key_may_be_empty(tmp_path):
    assert read(write_lines(tmp_path / "a.json", [json.dumps({"": TEXTS})])) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.txt", b"one\nt\0wo three", {}, "line 2: .* NUL character"),
        ("a.txt", "東京".encode("utf-16-le"), {"encoding": "utf-16"}, "no byte-order mark.*\n.*utf-16-le"),
        ("a.csv", b"```csv\ntext\nOne two\n```", {}, "Markdown code fence"),
        ("a.jsonl", b'```json\n{"text": "a"}\n```', {}, "Markdown code fence"),
        ("a.jsonl", b'{"text": "a",}', {}, "trailing comma"),
        ("a.jsonl", b'# made today\n{"text": "a"}', {}, "no comments"),
        ("a.json", b'["a",]', {}, "trailing comma"),
        ("a.json", b'[{"text": "a", "n": NaN}]', {}, "NaN or Infinity"),
        ("a.json", b'["a", "b"]', {"holdout_by": "id"}, "without columns, but data.holdout_by"),
        ("a.csv", b"id,score\n1,0.5\n2,0.7", {}, "no column of text"),
        ("a.fasta", b"\x1b[32m>a\x1b[0m\nMKV", {}, "colour codes"),
    ],
)
def test_a_refusal_names_its_true_cause(tmp_path, name, content, options, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name, **options)
