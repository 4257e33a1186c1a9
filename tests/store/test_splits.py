import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from mlm_tpu.console import ProgressBar
from mlm_tpu.readers.corpus import content_hash
from mlm_tpu.store.format_1 import splits as format_1_splits
from mlm_tpu.store.indexing import partitions, splits
from tests.support import sentences


def hashes_of(texts):
    return np.array([content_hash(str(text)) for text in texts], np.uint64)


def source_of(texts, groups=()):
    return SimpleNamespace(hashes=hashes_of(texts), groups=hashes_of(groups))


def in_shards(source, size=17):
    for start in range(0, len(source.hashes), size):
        yield SimpleNamespace(hashes=source.hashes[start : start + size], groups=source.groups[start : start + size])


@pytest.fixture
def split(tmp_path):
    def run(sources, share, deduplicate=False):
        records = sum(len(source.hashes) for source in sources)
        shards = [in_shards(source) for source in sources]
        bar = ProgressBar("", None, 0)
        scratch = tmp_path / "scratch"
        with splits.split_records(shards, records, scratch, bar, share=share, deduplicate=deduplicate) as result:
            is_excluded = np.concatenate([result.excluded.take(len(source.hashes)) for source in sources])
            return SimpleNamespace(
                train=np.flatnonzero(~is_excluded).tolist(),
                validation=np.flatnonzero(result.evaluated.take(records)).tolist(),
                withheld=result.withheld,
                duplicates=result.duplicates,
            )

    return run


def split_as_format_1(sources, share, deduplicate):
    hashes = np.concatenate([source.hashes for source in sources])
    groups = hashes
    if any(len(source.groups) for source in sources):
        groups = np.concatenate([source.groups if len(source.groups) else source.hashes for source in sources])
    source_ends = np.cumsum([len(source.hashes) for source in sources])
    store = SimpleNamespace(hashes=hashes, groups=lambda: groups, source_ends=source_ends)
    result = format_1_splits.split_store(store, share, deduplicate=deduplicate)
    return SimpleNamespace(
        train=result.train.indices.tolist(),
        validation=result.validation.indices.tolist() if result.validation else [],
        withheld=result.withheld,
        duplicates=result.duplicates,
    )


def random_source(rng):
    """Texts and groups are small numbers, so they repeat within and across sources, and a group may equal a text."""
    records = rng.choice([1, 2, 30, 100])
    texts = rng.integers(rng.choice([3, 40, 400]), size=records)
    groups = rng.integers(rng.choice([1, 4, 60]), size=records)
    return source_of(texts, groups if rng.random() < 0.4 else ())


@pytest.mark.parametrize("seed", range(48))
def test_the_splits_are_those_of_format_1(seed, split, monkeypatch):
    rng = np.random.default_rng(seed)
    limit = int(rng.choice([1, 3, 8, 10_000]))
    monkeypatch.setattr(splits, "MAX_HELD_OUT", limit)
    monkeypatch.setattr(format_1_splits, "MAX_HELD_OUT", limit)
    monkeypatch.setattr(splits, "_RECORDS_PER_RANGE", 50)
    monkeypatch.setattr(partitions, "_BUFFERED_ROWS", 20)
    sources = [random_source(rng) for _ in range(rng.integers(1, 5))]
    share = [0, 0.01, 0.1, 0.25, 0.5, 0.99][seed % 6]
    deduplicate = rng.random() < 0.5

    assert split(sources, share, deduplicate) == split_as_format_1(sources, share, deduplicate)


def test_a_duplicate_is_never_in_both_splits(split):
    distinct = sorted(set(sentences(200)))
    lines = np.array(distinct * 3)
    result = split([source_of(lines)], 0.1)

    held_out = set(lines[result.validation])
    assert len(result.validation) == len(held_out) == round(0.1 * len(distinct))
    remaining = list(set(distinct) - held_out)
    assert sorted(lines[result.train]) == sorted(remaining * 3)


@pytest.mark.parametrize(
    ("lines", "share", "expected"),
    [
        (["a"], 0.5, 0),
        (["a", "a"], 0.5, 0),
        (["a", "b"], 0.01, 1),
        (["a", "b"], 0.99, 1),
        (list("abcdefgh"), 0.9, 3),
    ],
)
def test_at_least_one_is_held_out_and_never_all_or_too_many(lines, share, expected, split, monkeypatch):
    monkeypatch.setattr(splits, "MAX_HELD_OUT", 3)
    result = split([source_of(lines)], share)
    assert len(result.validation) == expected
    assert len(result.train) == len(lines) - expected


@pytest.mark.parametrize(("deduplicate", "kept"), [(False, [0, 1, 2, 3, 4]), (True, [0, 1, 3])])
def test_duplicates_are_counted_and_deduplication_keeps_each_first_copy(split, deduplicate, kept):
    result = split([source_of("babca")], 0, deduplicate)
    assert result.train == kept
    assert result.duplicates == 2
    assert result.validation == []


def test_temporary_files_are_removed_and_those_of_a_killed_attempt_are_not_read(split, tmp_path):
    abandoned = tmp_path / "scratch" / "excluded" / "0.record"
    abandoned.parent.mkdir(parents=True)
    np.array([1], np.int64).tofile(abandoned)

    assert split([source_of("abc")], 0).train == [0, 1, 2]
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_during_a_query_is_an_interrupt_and_leaves_no_temporary_file(split, tmp_path, monkeypatch):
    def endless_query(database):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        database.execute("SELECT sum(hash(range)) FROM range(10_000_000_000)")

    monkeypatch.setattr(splits, "_choose_evaluated", endless_query)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            split([source_of("abc")], 0)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert list(tmp_path.iterdir()) == []
