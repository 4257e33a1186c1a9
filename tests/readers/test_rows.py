"""Labelled rows come back as pandas, Arrow and `datasets` saved them, or the file is refused with the key to set."""

import json
import random
from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from mlm_tpu import UserError
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.console import ProgressBar
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.demo import demo_file
from mlm_tpu.readers.rows import read_rows
from mlm_tpu.readers.spelled_lists import parse_list
from tests.readers.labelled import examples, rows_and_counts, rows_of
from tests.support import sentences, shared_data, write_lines

TEXTS = sentences(6)
CLASSES = ["good", "bad", "good", "fair", "bad", "good"]
EXAMPLES = list(zip(TEXTS, CLASSES, strict=True))
WORDS = [["It", "'s", '"', "a\\b", "1/2"], ["Zoë", ",", "😀", "]"]]
TAGS = [["O", "O", "O", "B-X", "I-X"], ["B-PER", "O", "O", "O"]]

SAVE = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, sep=";", index=False),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "a.json": lambda frame, path: frame.to_json(path, orient="records", double_precision=15),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, double_precision=15),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.arrow": lambda frame, path: frame.to_feather(path),
}


def save(path, **columns):
    SAVE[path.name](pd.DataFrame(columns), path)
    return path


@pytest.fixture(params=SAVE)
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def csv(tmp_path):
    return lambda *lines: write_lines(tmp_path / "a.csv", lines)


def test_every_format_gives_text_pair_label_split_and_group(path):
    seconds = [f'{text},\n"and more"' for text in sentences(6, seed=1)]
    splits = ["train", "Training", "VAL", "dev", "valid", "test"]
    save(path, premise=TEXTS, hypothesis=seconds, verdict=CLASSES, part=splits, author=list("aabbcc"))
    rows = rows_of(path, pair="hypothesis", label="verdict", split_column="part", holdout_by="author")
    assert [(row.text, row.label) for row in rows] == EXAMPLES
    assert [row.pair for row in rows] == seconds
    assert [row.split for row in rows] == ["train", "train", "validation", "validation", "validation", "test"]
    assert [row.group for row in rows] == list("aabbcc")


def test_every_format_gives_lists_and_finds_the_words(path):
    parts_of_speech = [["PRONOUN"] * len(words) for words in WORDS]
    save(path, text=[" ".join(words) for words in WORDS], pos=parts_of_speech, tokens=WORDS, ner=TAGS)
    assert examples(path, label="ner") == list(zip(WORDS, TAGS, strict=True))
    assert examples(path, column="tokens") == [(words, None) for words in WORDS]


def test_the_text_is_preferred_to_its_words_for_a_class(path):
    save(path, text=TEXTS, tokens=[text.split() for text in TEXTS], label=CLASSES)
    assert examples(path, label="label") == EXAMPLES


def test_numbers_keep_their_digits_and_missing_ones_are_empty(path):
    save(path, text=TEXTS[:3], y=[0.123456789012345, np.nan, -2.5], ids=[[1, 2], [], [3]], flag=[True, False, True])
    assert [row.label for row in rows_of(path, label="y")] == ["0.123456789012345", "", "-2.5"]
    assert [row.label for row in rows_of(path, label="ids")] == [["1", "2"], [], ["3"]]
    assert [row.label.lower() for row in rows_of(path, label="flag")] == ["true", "false", "true"]


def test_a_row_without_any_value_is_no_example_but_keeps_its_place_in_predictions(csv):
    path = csv("text,verdict", "an otter,good", "  ", "a moth,", ",bad", ",", ",")
    assert examples(path, label="verdict") == [("an otter", "good"), ("a moth", ""), ("", "bad")]
    assert [row.text for row in rows_of(path, column="text")] == ["an otter", "", "a moth", "", "", ""]


def test_indicator_columns_give_the_names_of_those_that_are_set(path):
    save(path, comment=TEXTS[:3], rude=[1, 0, 0], spam=[1.0, 1.0, 0.0], off=[False, True, False])
    labels = [row.label for row in rows_of(path, label=["rude", "spam", "off"])]
    assert labels == [["rude", "spam"], ["spam", "off"], []]


def test_arrow_nan_null_lists_and_nested_fields(tmp_path):
    path = tmp_path / "a.parquet"
    columns = {
        "doc": [{"body": text} for text in TEXTS[:3]],
        "y": [float("nan"), 0.1 + 0.2, None],
        "tags": [None, ["a", None], ["b"]],
    }
    pyarrow.parquet.write_table(pa.table(columns), path)
    rows = rows_of(path, column="doc.body", label="y", pair="tags")
    assert [row.text for row in rows] == TEXTS[:3]
    assert [row.label for row in rows] == ["", repr(0.1 + 0.2), ""]
    assert [row.pair for row in rows] == ["", ["a", ""], ["b"]]
    assert rows[2].where == f"{path}, row 3"


@pytest.mark.parametrize("saved_as", ["parquet", "arrow"])
def test_class_labels_of_datasets_become_their_names(tmp_path, saved_as):
    classes = datasets.ClassLabel(names=["neg", "pos"])
    features = datasets.Features(
        text=datasets.Value("string"), label=classes, tags=datasets.List(classes), meta={"label": classes}
    )
    columns = {
        "text": TEXTS[:3],
        "label": [1, -1, 0],
        "tags": [[0, 1], [], [1]],
        "meta": [{"label": number} for number in (0, 0, 1)],
    }
    dataset = datasets.Dataset.from_dict(columns, features)
    if saved_as == "parquet":
        dataset.to_parquet(tmp_path / "a.parquet")
    else:
        dataset.save_to_disk(tmp_path)
    [path] = tmp_path.glob(f"*.{saved_as}")
    assert [row.label for row in rows_of(path, label="label")] == ["pos", "", "neg"]
    assert [row.label for row in rows_of(path, label="tags")] == [["neg", "pos"], [], ["pos"]]
    assert [row.label for row in rows_of(path, label="meta.label")] == ["neg", "neg", "pos"]


def test_a_class_without_a_name_is_a_bad_record(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["neg", "pos"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pa.table({"text": TEXTS[:2], "label": [1, 2]}, metadata=metadata), tmp_path / "a")
    with pytest.raises(UserError, match=r"row 2: .*'label'.*a class without a name"):
        rows_of(tmp_path / "a", label="label")


def test_lists_are_read_as_json_python_and_numpy_spell_them():
    generator = random.Random(0)
    for _ in range(300):
        words = ["".join(generator.choices("ab '\"\\/,[]\n\té😀", k=3)) for _ in range(generator.randrange(30))]
        for spelling in (json.dumps(words), str(words), str(np.array(words)), str(list(np.array(words)))):
            assert parse_list(spelling) == words, spelling
    assert parse_list(str(np.arange(40))) == list(map(str, range(40)))
    assert parse_list(str(list(np.arange(2)))) == ["0", "1"]
    assert parse_list("[true, null, 1e-3]") == ["true", "", "1e-3"]


@pytest.mark.parametrize("cell", ["[deleted]", "[1] and [2]", "[[1], [2]]", "['a]", r"['\x']", r'["\ud83d"]', "1, 2"])
def test_other_brackets_are_text(cell):
    assert parse_list(cell) is None


def test_a_text_in_brackets_stays_text_beside_a_class(csv):
    assert examples(csv("text,label", "[1],a"), label="label") == [("[1]", "a")]


def test_a_separator_splits_the_label(csv):
    path = csv("text,topics", "one,a; b", "two,", "[3],c;")
    assert examples(path, label="topics", label_separator=";") == [("one", ["a", "b"]), ("two", []), ("[3]", ["c"])]


def test_a_column_named_like_a_split_moves_its_rows(csv):
    path = csv("text,set,validation", "a,train,", "b,train,True", "c,test,False", ",,")
    assert [row.split for row in rows_of(path, split_column=["set", "validation"])] == ["train", "validation", "test"]
    assert [row.split for row in rows_of(path, split_column="validation")] == ["train", "validation", "train"]


def test_the_labels_name_finds_the_header(csv):
    path = csv("Survey of 2020", "What did you think of it?,Overall verdict (one word)", *map(",".join, EXAMPLES))
    assert examples(path, label="overall verdict (one word)") == EXAMPLES


def test_a_number_past_the_last_column_is_the_labels_name(csv):
    assert examples(csv("1st,2500", "H24C,0.5", "H24E,0.25"), column=0, label="2500") == [
        ("H24C", "0.5"),
        ("H24E", "0.25"),
    ]


def test_columns_by_number_without_a_header(csv):
    [row, _] = rows_of(csv("A dog,A cat,2.5", "A man,A boy,4"), header=0, column=0, pair=1, label=2)
    assert (row.text, row.pair, row.label, row.place) == ("A dog", "A cat", "2.5", 1)


def test_a_target_is_never_detected_or_matched_as_the_text(csv):
    path = csv("title,text,note", *(f"{text[:20].strip()},{text},x" for text in TEXTS))
    assert examples(path, label="text") == [(text[:20].strip(), text) for text in TEXTS]
    assert examples(path, label="text", column="*", join="|")[0] == (f"{TEXTS[0][:20].strip()}|x", TEXTS[0])


def test_the_quotes_of_an_unquoted_tsv_are_text(tmp_path):
    texts = ['"It opens here', 'and closes here"', '" Yes , " he said', '"All of it"', 'a 5" disk', '"never closed']
    lines = ["index\tsentence1\tsentence2\tlabel", *(f"{n}\t{text}\t{text}\t1" for n, text in enumerate(texts))]
    rows = rows_of(write_lines(tmp_path / "a.tsv", lines), column="sentence1", pair="sentence2", label="label")
    assert [row.text for row in rows] == texts
    assert [row.pair for row in rows] == texts


def test_the_quotes_of_a_quoted_tsv_are_not(tmp_path):
    texts = ['"Yes," he said', 'a 5" disk']
    assert examples(save(tmp_path / "a.tsv", text=texts, label=["a", "b"]), label="label")[0] == (texts[0], "a")


def test_text_fasta_and_json_strings_give_a_text_alone(tmp_path):
    assert examples(write_lines(tmp_path / "a.txt", TEXTS)) == [(text, None) for text in TEXTS]
    assert examples(write_lines(tmp_path / "a.json", [json.dumps({"data": WORDS})])) == [(w, None) for w in WORDS]
    [row] = rows_of(write_lines(tmp_path / "a.fasta", [">P1 kinase", "MKV", "LA"]))
    assert (row.text, row.group) == ("MKVLA", "P1")
    assert len(rows_of(demo_file(), max_records=2)) == 2


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl", "a.conll"])
def test_an_empty_file_has_no_rows(tmp_path, name):
    (tmp_path / name).touch()
    assert rows_of(tmp_path / name, label=1) == []


TABLE = ["text,verdict", *map(",".join, EXAMPLES)]


@pytest.mark.parametrize(
    ("name", "lines", "options", "message"),
    [
        ("a.csv", TABLE, {"label": "label"}, r"no column 'label', but 0 \('text'\), 1 \('verdict'\).\nSet data.label"),
        ("a.csv", TABLE, {"pair": "other"}, "Set data.pair"),
        ("a.csv", TABLE, {"pair": "*"}, "data.pair matches several"),
        ("a.csv", TABLE, {"split_column": "set"}, "Set data.split_column"),
        ("a.csv", TABLE, {"column": [0, 1]}, "data.pair, or set data.join"),
        ("a.csv", TABLE, {"label": [0, 1]}, "no column left for the text"),
        ("a.csv", ["What they wrote to us in the mail,label", *TABLE[1:]], {"label": 1}, "may be a header"),
        ("a.csv", ["What they wrote to us in the mail,0-5?", "A b,1", "C d,2"], {"label": 1}, "may be a header"),
        ("a.csv", ["Great,good", *TABLE[1:]], {"label": 1}, "may be a header"),
        (
            "a.csv",
            ["url,tweet,y", *(f"https://a.org/{'x' * 60}{n},hi you {n},1" for n in range(5))],
            {"label": "y"},
            "URLs.*'tweet'",
        ),
        ("a.txt", TEXTS, {"label": "y"}, "plain text, so it has no column 'y' for data.label"),
        ("a.fasta", [">a", "MKV"], {"split_column": 0}, "FASTA, so it has no column 0 for data.split_column"),
        ("a.json", ['{"text": ["a b", "c d"], "y": [0, 1]}'], {"label": "y"}, "one object for each row"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_remedy(tmp_path, name, lines, options, message):
    with pytest.raises(UserError, match=message):
        rows_of(write_lines(tmp_path / name, lines), **options)


@pytest.mark.parametrize(
    ("name", "lines", "options", "message"),
    [
        ("a.csv", ["text,set", "a,holdout", "b,test"], {"split_column": "set"}, "'holdout', which is no split"),
        ("a.csv", ["text,dev", "a,maybe", "b,1"], {"split_column": "dev"}, "'maybe', but must say yes or no"),
        ("a.csv", ["text,train", "a,0", "b,1"], {"split_column": "train"}, "in no split"),
        ("a.csv", ["text,x,y", "a,1,-1", "b,0,1"], {"label": ["x", "y"]}, "'y' has '-1'"),
        ("a.csv", ["text,y", f"a,{np.arange(2000)}", "b,[1]"], {"label": "y"}, "shortened"),
        ("a.csv", ["text,y", "a", "b,1"], {"label": "y"}, "has 1 cell"),
        ("a.jsonl", ["", '{"text": "a"}', '{"text": "b", "y": 1}'], {"label": "y"}, "'y' is missing"),
        ("a.jsonl", ["", '{"text": "a", "y": [[1]]}', '{"text": "b", "y": 1}'], {"label": "y"}, "a nested list"),
        ("a.jsonl", ["", '"a"', '{"text": "b", "y": 1}'], {"label": "y"}, "not an object"),
    ],
)
def test_a_bad_record_stops_with_its_line_or_is_skipped(tmp_path, name, lines, options, message):
    path = write_lines(tmp_path / name, lines)
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        rows_of(path, **options)
    rows, counts = rows_and_counts(path, on_error="skip", **options)
    assert [row.text for row in rows] == ["b"]
    assert counts["skipped"] == 1


def test_files_in_which_different_columns_are_detected_are_refused(tmp_path):
    first = save(tmp_path / "a.csv", text=TEXTS, y=CLASSES)
    second = save(tmp_path / "a.jsonl", review=TEXTS, y=CLASSES)
    with pytest.raises(UserError, match="do not share a column"):
        rows_of(first, second, label="y")


def test_max_records_counts_rows_with_text_over_all_files(tmp_path):
    first = write_lines(tmp_path / "a.csv", ["text,y", "a,1", ",2"])
    second = write_lines(tmp_path / "b.csv", ["y,text", "3,b", "broken"])
    assert examples(first, second, label="y", max_records=2) == [("a", "1"), ("", "2"), ("b", "3")]


def test_the_transform_changes_text_and_pair_and_drops_rows(tmp_path, csv):
    hook = write_lines(tmp_path / "hook.py", ["def shout(text):", "    return None if text == 'x' else text.upper()"])
    options = {"transform": f"{hook}:shout", "label": "y"}
    rows, counts = rows_and_counts(csv("text,other,y", "a,b,c", "x,b,c", "a,x,c"), pair="other", **options)
    assert [(row.text, row.pair, row.label) for row in rows] == [("A", "B", "c")]
    assert counts["dropped"] == 2
    with pytest.raises(UserError, match="the text is a list"):
        rows_of(save(tmp_path / "a.jsonl", tokens=WORDS, y=TAGS), **options)


def test_the_bar_ends_at_the_size_of_the_files(path):
    corpus = Corpus("data.train", [save(path, text=TEXTS)] * 2)
    bar = ProgressBar("Reading", None, 0)
    assert len(list(read_rows(corpus, ReadContext(corpus.options), bar))) == 2 * len(TEXTS)
    assert bar.done == 2 * path.stat().st_size


def test_a_file_that_changes_after_it_was_read_is_refused(tmp_path):
    paths = [write_lines(tmp_path / name, TABLE) for name in ("a.csv", "b.csv")]
    corpus = Corpus("data.train", paths, ReadingOptions(label="verdict"))
    rows = read_rows(corpus, ReadContext(corpus.options))
    next(row for row in rows if row.file == paths[1])
    write_lines(paths[0], TABLE[:2])
    with pytest.raises(UserError, match="changed"):
        list(rows)


def test_flip_has_its_published_splits():
    path = shared_data("labelled/flip_gb1/three_vs_rest.csv")
    rows = rows_of(path, label="target", split_column=["set", "validation"])
    assert Counter(row.split for row in rows) == {"train": 2691, "validation": 299, "test": 5743}


@pytest.mark.parametrize(
    ("name", "column", "label"),
    [("banking77/test.csv", "text", "category"), ("blat_ecolx/BLAT_ECOLX_Ranganathan2015.csv", "mutant", "2500")],
)
def test_real_tables_are_read_as_pandas_reads_them(name, column, label):
    path = shared_data(f"labelled/{name}")
    frame = pd.read_csv(path, dtype=str, keep_default_na=False)
    assert examples(path, column=column, label=label) == list(zip(frame[column].str.strip(), frame[label], strict=True))
