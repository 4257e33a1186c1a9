"""CoNLL in its usual dialects."""

import pytest

from mlm_tpu import UserError
from mlm_tpu.readers import context as limits
from mlm_tpu.readers.formats import format_from_extension
from tests.readers.labelled import examples, rows_and_counts, rows_of
from tests.support import read, shared_data, write_lines

SENTENCES = [
    (["#hashtag", "New", "York", '"'], ["O", "B-LOC", "I-LOC", "O"]),
    (["#", "=", "1"], ["O", "O", "O"]),
    ([">", "Zoë", ",", "10\u00a0000"], ["O", "B-PER", "O", "O"]),
]


def conll_lines(line="{word}\t{tag}", between=""):
    lines = []
    for words, tags in SENTENCES:
        pairs = enumerate(zip(words, tags, strict=True), 1)
        lines += [line.format(number=number, word=word, tag=tag) for number, (word, tag) in pairs]
        lines.append(between)
    return lines


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv", "a.test.annotated"])
@pytest.mark.parametrize(
    "lines",
    [
        conll_lines(),
        conll_lines(between="\t")[:-1],
        conll_lines("{word}  {tag} \r"),
        ["\r".join(conll_lines())],
        ["-DOCSTART- -X- -X- O", "", *conll_lines("{word} NN I-NP {tag}")],
        ["word\ttag", *conll_lines()],
        ["# id 7f\tdomain=en", *conll_lines("{word} _ _ {tag}")],
        conll_lines("{number}\t{word}\t{tag}"),
    ],
)
def test_dialects_are_known_by_extension_or_content(tmp_path, name, lines):
    assert examples(write_lines(tmp_path / name, lines)) == SENTENCES


def test_the_place_is_the_sentences_first_line(tmp_path):
    assert [row.place for row in rows_of(write_lines(tmp_path / "a.bio", conll_lines()))] == [1, 6, 10]


def test_columns_by_number_or_by_the_headers_names(tmp_path):
    lines = conll_lines("{tag}\t{word}\tx")
    assert examples(write_lines(tmp_path / "a.iob", lines), column=1, label=0) == SENTENCES
    path = write_lines(tmp_path / "b.iob", ["entity\tmot\tnote", *lines])
    assert examples(path, column="mot", label="entity") == SENTENCES
    path = write_lines(tmp_path / "c.iob", ["A title", "entity\tmot\tnote", *lines])
    assert examples(path, header=2, column="mot", label=0) == SENTENCES


def test_words_alone_have_no_label(tmp_path):
    path = write_lines(tmp_path / "a.conll", conll_lines("{word}"))
    assert examples(path) == [(words, None) for words, _ in SENTENCES]


def test_conll_u_gives_words_and_upos(tmp_path):
    words = [("1-2", "du", "_"), ("1", "de", "ADP"), ("2", "le", "DET"), ("2.1", "x", "X"), ("3", "10 000", "NUM")]
    lines = [f"{number}\t{word}\t_\t{tag}" + "\t_" * 6 for number, word, tag in words]
    path = write_lines(tmp_path / "a.conllu", ["# newdoc", "# text = du 10 000", "# checked twice", *lines, ""])
    assert examples(path) == [(["de", "le", "10 000"], ["ADP", "DET", "NUM"])]


def test_parts_of_speech_are_known_by_their_sentences(tmp_path):
    path = write_lines(tmp_path / "a.txt", ["The DT", "dog NN", ""] * 3)
    assert examples(path) == [(["The", "dog"], ["DT", "NN"])] * 3


@pytest.mark.parametrize("row", ["MKVLAAGIVGLLLAQW{n}\tsoluble", "H2{n}C\t0.{n}", "a fine film {n}\tO"])
def test_a_table_with_blank_lines_is_not_conll(tmp_path, row):
    rows = [row.format(n=n) for n in range(6)]
    path = write_lines(tmp_path / "a.tsv", ["text\tlabel", *rows[:2], "", *rows[2:4], "", *rows[4:]])
    assert examples(path, label="label") == [tuple(row.split("\t")) for row in rows]


@pytest.mark.parametrize(
    ("line", "message"),
    [(b"York", "has 1 column"), (b"York\t", "has 1 column"), (b"\tO", "is missing"), (b"Y\xff\tO", "not utf-8")],
)
def test_a_bad_line_makes_its_whole_sentence_a_bad_record(tmp_path, line, message):
    path = write_lines(tmp_path / "a.conll", conll_lines())
    path.write_bytes(path.read_bytes().replace(b"York\tI-LOC", line))
    with pytest.raises(UserError, match=f"line 3: .*{message}"):
        rows_of(path, encoding="utf-8")
    rows, counts = rows_and_counts(path, encoding="utf-8", on_error="skip")
    assert [(row.text, row.label) for row in rows] == SENTENCES[1:]
    assert counts["skipped"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "ner_tags"}, "Set data.label to one number"),
        ({"label": 2}, "no column 2"),
        ({"pair": 1}, "CoNLL, so it has no column 1 for data.pair"),
    ],
)
def test_a_column_that_it_lacks_is_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        rows_of(write_lines(tmp_path / "a.conll", conll_lines()), **options)


def test_an_endless_sentence_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_LINES", 4)
    assert len(rows_of(write_lines(tmp_path / "a.conll", conll_lines()))) == 3
    with pytest.raises(UserError, match="line 1: a record has more than 4 lines"):
        rows_of(write_lines(tmp_path / "b.conll", ["a\tO"] * 5))


def test_pretraining_reads_sentences_only_when_asked(tmp_path):
    path = write_lines(tmp_path / "a.conll", ["New NNP B-LOC", "York NNP I-LOC", "", "wins VBZ O"])
    assert read(path, format="conll") == ["New York", "wins"]
    assert read(path) == ["New NNP B-LOC", "York NNP I-LOC", "wins VBZ O"]
    assert format_from_extension(path) is None  # Fingerprints hold it.


@pytest.mark.parametrize(("name", "count"), [("wnut17train.conll", 3394), ("emerging.test.annotated", 1287)])
def test_wnut_has_its_published_sentences(name, count):
    assert len(rows_of(shared_data(f"labelled/wnut17/{name}"))) == count
