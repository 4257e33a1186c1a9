import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from mlm_tpu import UserError
from mlm_tpu.cache import Cache
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.store import builder, shards, splits
from mlm_tpu.store.builder import StoreBuilder
from mlm_tpu.store.splits import split_store
from mlm_tpu.store.token_store import TokenStore
from mlm_tpu.tokenization.tokenizer import Tokenizer
from tests.support import contents, records_of, sentences, write_lines


@pytest.fixture
def build(tmp_path, tokenizers):
    return lambda file, arch="bert": StoreBuilder(
        Corpus("key", [file]), tokenizers[arch], Cache(tmp_path / "cache")
    ).folder()


@pytest.fixture
def encoded(monkeypatch):
    """Makes shards small, and fills with one item for each that is tokenized."""
    calls, encode = [], shards.encode
    monkeypatch.setattr(builder, "MIN_SHARD_CHARACTERS", 5000)
    monkeypatch.setattr(shards, "_CHARACTERS_AT_ONCE", 700)
    monkeypatch.setattr(shards, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


def hold_out(store, share):
    division = split_store(store, share)
    return division.train, division.validation


def test_a_store_of_many_shards_gives_back_the_tokenizers_ids(build, corpus, tokenizers, encoded):
    built = TokenStore(build(corpus))
    expected = [tokenizers["bert"].backend.encode(line, add_special_tokens=False).ids for line in sentences(400)]
    assert len(encoded) > 3
    assert built.read(built.starts[::-1], built.lengths[::-1]).tolist() == [t for ids in expected[::-1] for t in ids]
    assert built.counts["words"] == len(corpus.read_text().split())


def test_offsets_hold_past_two_to_the_32_tokens(build, corpus, tmp_path):
    folder, size = build(corpus), 1 << 24
    small, about = TokenStore(folder), json.loads((folder / "store.json").read_text())
    filler = pa.record_batch(
        {"tokens": pa.LargeListArray.from_arrays([0, size], np.zeros(size, np.uint16)), "hash": np.zeros(1, np.uint64)}
    )
    (folder / "filler").write_bytes(shards.serialize(filler, {}))
    (folder / "store.json").write_text(json.dumps(about | {"shards": ["filler"] * 257 + about["shards"]}))
    large = TokenStore(folder)
    assert large.starts[-1] > 2**32
    np.testing.assert_array_equal(
        large.read(large.starts[257:], large.lengths[257:]), small.read(small.starts, small.lengths)
    )


def test_a_moved_corpus_finds_its_store(build, corpus, tmp_path, monkeypatch):
    first = build(corpus)
    assert build(corpus, "t5") != first
    monkeypatch.delattr(Tokenizer, "encode")
    assert build(Path(shutil.copy(corpus, tmp_path / "moved.txt"))) == first


def test_a_known_file_is_not_read_again(build, corpus):
    time.sleep(0.1)
    first = build(corpus)
    with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as opening:
        assert build(corpus) == first
    opened = [call.args[0] for call in opening.call_args_list]
    assert opened
    assert corpus not in opened


def test_an_edit_that_keeps_size_and_time_is_noticed(build, tmp_path):
    file = write_lines(tmp_path / "a.txt", ["green moth"])
    time.sleep(0.1)
    first, stat = build(file), file.stat()
    write_lines(file, ["small moth"])
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert build(file) != first


def test_an_interrupted_build_redoes_only_its_unfinished_shards(
    build, corpus, tokenizers, tmp_path, encoded, monkeypatch
):
    whole = StoreBuilder(Corpus("key", [corpus]), tokenizers["bert"], Cache(tmp_path / "other")).folder()
    count, write = len(encoded), StoreBuilder._write

    def write_three(*arguments):
        if len(encoded) > count + 3:
            raise KeyboardInterrupt
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(StoreBuilder, "_write", write_three)
        with pytest.raises(KeyboardInterrupt):
            build(corpus)
    encoded.clear()
    assert contents(build(corpus)) == contents(whole)
    assert len(encoded) == count - 3


@pytest.mark.parametrize("files", [1, 12])
def test_hosts_divide_the_shards_and_each_gets_the_same_store(tokenizers, tmp_path, encoded, files):
    corpus = Corpus("key", [write_lines(tmp_path / f"{n}.txt", sentences(480 // files, n)) for n in range(files)])
    alone, count = StoreBuilder(corpus, tokenizers["bert"], Cache(tmp_path / "alone")).folder(), len(encoded)
    hosts = [
        StoreBuilder(corpus, tokenizers["bert"], Cache(tmp_path / f"host{n}", tmp_path / "shared")) for n in range(3)
    ]
    for number, host in enumerate(hosts):
        encoded.clear()
        host.write_share(number, 3)
        assert abs(len(encoded) - count / 3) <= 2
    encoded.clear()
    for host in hosts:
        assert contents(host.folder()) == {name: data for name, data in contents(alone).items() if "part" not in name}
    assert not encoded


def test_a_damaged_or_newer_store_is_refused(build, corpus):
    folder = build(corpus)
    (folder / "shard-00000-00000.arrow").write_bytes(b"ARROW1")
    with pytest.raises(UserError, match="damaged"):
        TokenStore(folder)
    (folder / "store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        TokenStore(folder)


def test_a_duplicate_never_sits_on_both_sides(tokenizers):
    distinct = sorted(set(sentences(200)))
    lines = np.array(distinct * 3)
    train, held = hold_out(records_of(lines, tokenizers["bert"]).store, 0.1)
    assert len(held) == len(set(lines[held.indices])) == round(0.1 * len(distinct))
    assert sorted(lines[train.indices]) == sorted(list(set(distinct) - set(lines[held.indices])) * 3)


def test_the_held_out_records_depend_on_neither_order_nor_tokenizer(tokenizers):
    def held(lines, arch):
        return {lines[n] for n in hold_out(records_of(lines, tokenizers[arch]).store, 0.1)[1].indices}

    assert held(sentences(100), "bert") == held(sentences(100)[::-1], "t5")


@pytest.mark.parametrize(
    ("lines", "share", "expected"),
    [(["a"], 0.5, 0), (["a", "a"], 0.5, 0), (["a", "b"], 0.01, 1), (["a", "b"], 0.99, 1), (list("abcdefgh"), 0.9, 3)],
)
def test_at_least_one_is_held_out_and_never_all_or_too_many(lines, share, expected, tokenizers, monkeypatch):
    monkeypatch.setattr(splits, "MAX_HELD_OUT", 3)
    train, held = hold_out(records_of(lines, tokenizers["bert"]).store, share)
    assert (len(train), len(held or ())) == (len(lines) - expected, expected)
