"""A tokenizer for a large corpus is trained on excerpts. The limits are lowered, so that a small corpus is large."""

import json
from collections import Counter

import pytest

from mlm_tpu import UserError
from mlm_tpu.cache import Cache
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.console import ProgressBar
from mlm_tpu.readers import pieces
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.tokenization import training
from mlm_tpu.tokenization.excerpts import read_excerpts
from mlm_tpu.tokenization.training import TokenizerRecipe, train_or_reuse_tokenizer
from tests.support import sentences, write_lines

RECIPE = TokenizerRecipe("bert", "wordpiece", 200)


def numbered_corpus(folder, files, **options):
    """The numbers below 10,000 in order, as records of 9 characters."""
    lines = [f"{number:09}" for number in range(10_000)]
    size = len(lines) // files
    paths = [write_lines(folder / f"{file:04}.txt", lines[file * size :][:size]) for file in range(files)]
    return Corpus("data.train", paths, ReadingOptions(**options))


def excerpts(corpus):
    bar = ProgressBar("", None, 0)
    records = list(read_excerpts(corpus, characters=9 * 500, places=10, bar=bar))
    assert bar.done == sum(corpus.sizes)
    return records


@pytest.mark.parametrize("files", [1, 5, 100, 500])
def test_each_tenth_of_a_sorted_corpus_gives_a_tenth_of_the_text(tmp_path, monkeypatch, files):
    monkeypatch.setattr(pieces, "_MIN_PIECE_BYTES", 1000)
    monkeypatch.setattr(pieces, "_MAX_PIECE_BYTES", 1000)
    records = excerpts(numbered_corpus(tmp_path, files))
    assert len(set(records)) == 500
    # A piece begins at the first line break in its bytes, which may be a record early or late.
    assert Counter((int(record) + 1) // 1000 for record in records) == dict.fromkeys(range(10), 50)


def test_no_more_files_are_opened_than_there_are_places(tmp_path, monkeypatch):
    corpus = numbered_corpus(tmp_path, 100)
    opened = []
    read_file = corpus.read_file
    monkeypatch.setattr(corpus, "read_file", lambda file, *rest: opened.append(file) or read_file(file, *rest))
    excerpts(corpus)
    assert opened == corpus.files[::10]


def test_what_the_transform_drops_is_made_up_for(tmp_path):
    hook = write_lines(tmp_path / "hook.py", ["def keep(text): return text if text.endswith('7') else None"])
    records = excerpts(numbered_corpus(tmp_path, 100, transform=f"{hook}:keep"))
    assert len(records) == 500
    assert {record[-1] for record in records} == {"7"}


@pytest.mark.parametrize(("line", "message"), [({"text": ""}, "is empty"), ({"input_ids": [5, 6]}, "holds token ids")])
def test_a_large_corpus_without_text_is_refused_as_a_small_one_is(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        excerpts(Corpus("data.train", [write_lines(tmp_path / "a.jsonl", [json.dumps(line)] * 50)]))


def test_only_a_corpus_above_the_limit_gets_a_tokenizer_of_excerpts(tmp_path, monkeypatch):
    file = write_lines(tmp_path / "a.txt", [*sentences(400), "The Ω."])
    cache = Cache(tmp_path / "cache")
    monkeypatch.setattr(training, "SAMPLE_CHARACTERS", 5000)

    def knows_last_record(limit, **options):
        monkeypatch.setattr(training, "MAX_BYTES_READ_WHOLE", limit)
        corpus = Corpus("data.train", [file], ReadingOptions(**options))
        return "Ω" in train_or_reuse_tokenizer([corpus], RECIPE, cache).vocabulary

    size = file.stat().st_size
    assert knows_last_record(size)
    assert not knows_last_record(size - 1)
    assert knows_last_record(size - 1, max_records=401)
