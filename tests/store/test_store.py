import json
import math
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
from mlm_tpu.store.format_1 import builder, shards
from mlm_tpu.store.format_1.builder import StoreBuilder
from mlm_tpu.store.format_1.token_store import Records, TokenStore, unigram_entropy
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer
from tests.support import contents, records_of, sentences, write_lines


@pytest.fixture
def build(tmp_path, tokenizers):
    """A function that builds the store of one file, always in the same cache, and returns its folder."""

    def build_store(file, arch="bert"):
        return StoreBuilder(Corpus("key", [file]), tokenizers[arch], Cache(tmp_path / "cache")).folder()

    return build_store


@pytest.fixture
def encode_shard(monkeypatch):
    """Makes shards small, and returns a spy that is called once for each shard that is tokenized."""
    spy = mock.Mock(wraps=shards.encode)
    monkeypatch.setattr(builder, "MIN_SHARD_CHARACTERS", 5000)
    monkeypatch.setattr(shards, "_CHUNK_CHARACTERS", 700)
    monkeypatch.setattr(shards, "encode", spy)
    return spy


def wait_until_digests_are_cached():
    """The digest of a file that changed a moment ago is not cached."""
    time.sleep(0.1)


def test_a_store_of_many_shards_gives_back_the_tokenizers_ids(build, corpus, tokenizers, encode_shard):
    store = TokenStore(build(corpus))
    assert encode_shard.call_count > 3

    expected = []
    for line in reversed(sentences(400)):
        expected += tokenizers["bert"].backend.encode(line, add_special_tokens=False).ids
    assert store.read(store.starts[::-1], store.lengths[::-1]).tolist() == expected
    assert store.counts["words"] == len(corpus.read_text().split())


def test_offsets_hold_past_two_to_the_32_tokens(build, corpus):
    folder = build(corpus)
    small = TokenStore(folder)

    filler_tokens = 1 << 24
    fillers = 257
    one_long_record = pa.LargeListArray.from_arrays([0, filler_tokens], np.zeros(filler_tokens, np.uint16))
    filler = pa.record_batch({"tokens": one_long_record, "hash": np.zeros(1, np.uint64)})
    (folder / "filler").write_bytes(shards.serialize(filler, {}))
    index = json.loads((folder / "store.json").read_text())
    index["shards"] = ["filler"] * fillers + index["shards"]
    (folder / "store.json").write_text(json.dumps(index))

    large = TokenStore(folder)
    assert large.starts[-1] > 2**32
    after_the_fillers = large.read(large.starts[fillers:], large.lengths[fillers:])
    np.testing.assert_array_equal(after_the_fillers, small.read(small.starts, small.lengths))


def test_a_moved_corpus_finds_its_store(build, corpus, tmp_path, monkeypatch):
    folder = build(corpus)
    assert build(corpus, "t5") != folder

    moved = Path(shutil.copy(corpus, tmp_path / "moved.txt"))
    monkeypatch.delattr(Tokenizer, "encode")
    assert build(moved) == folder


def test_a_known_file_is_not_read_again(build, corpus):
    wait_until_digests_are_cached()
    folder = build(corpus)
    with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as open_spy:
        assert build(corpus) == folder
    opened = [call.args[0] for call in open_spy.call_args_list]
    assert opened
    assert corpus not in opened


def test_an_edit_that_keeps_size_and_time_is_noticed(build, tmp_path):
    file = write_lines(tmp_path / "a.txt", ["green moth"])
    wait_until_digests_are_cached()
    folder = build(file)

    stat = file.stat()
    write_lines(file, ["small moth"])
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert build(file) != folder


def test_an_interrupted_build_redoes_only_its_unfinished_shards(build, corpus, tokenizers, tmp_path, encode_shard):
    uninterrupted = StoreBuilder(Corpus("key", [corpus]), tokenizers["bert"], Cache(tmp_path / "other")).folder()
    total_shards = encode_shard.call_count
    write_shard = StoreBuilder._write_shard

    def write_only_three(*arguments):
        if encode_shard.call_count > 3:
            raise KeyboardInterrupt
        write_shard(*arguments)

    encode_shard.reset_mock()
    with mock.patch.object(StoreBuilder, "_write_shard", write_only_three), pytest.raises(KeyboardInterrupt):
        build(corpus)

    encode_shard.reset_mock()
    assert contents(build(corpus)) == contents(uninterrupted)
    assert encode_shard.call_count == total_shards - 3


@pytest.mark.parametrize("file_count", [1, 12])
def test_hosts_divide_the_shards_and_each_gets_the_same_store(tokenizers, tmp_path, encode_shard, file_count):
    lines_per_file = 480 // file_count
    files = [write_lines(tmp_path / f"{seed}.txt", sentences(lines_per_file, seed)) for seed in range(file_count)]
    corpus = Corpus("key", files)
    built_alone = StoreBuilder(corpus, tokenizers["bert"], Cache(tmp_path / "alone")).folder()
    total_shards = encode_shard.call_count

    hosts = 3
    caches = [Cache(tmp_path / f"host{host}", shared=tmp_path / "shared") for host in range(hosts)]
    builders = [StoreBuilder(corpus, tokenizers["bert"], cache) for cache in caches]
    for host, host_builder in enumerate(builders):
        encode_shard.reset_mock()
        host_builder.write_share(host, hosts)
        assert abs(encode_shard.call_count - total_shards / hosts) <= 2

    # The parts' JSON files stay in the shared cache.
    expected = {name: data for name, data in contents(built_alone).items() if "part" not in name}
    encode_shard.reset_mock()
    for host_builder in builders:
        assert contents(host_builder.folder()) == expected
    encode_shard.assert_not_called()


def test_a_damaged_or_newer_store_is_refused(build, corpus):
    folder = build(corpus)
    (folder / "shard-00000-00000.arrow").write_bytes(b"ARROW1")
    with pytest.raises(UserError, match="damaged"):
        TokenStore(folder)

    (folder / "store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        TokenStore(folder)


def test_the_unigram_entropy_is_that_of_the_given_records_in_nats():
    store = records_of(["AAC", "TTTTTT", "G"], load_tokenizer("dna")).store
    without_the_ts = Records(store, np.array([0, 2]))
    # Frequencies of 1/2, 1/4 and 1/4 make 1.5 bits.
    assert unigram_entropy(without_the_ts) == pytest.approx(1.5 * math.log(2))
