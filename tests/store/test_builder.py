"""Parts hold the tokenizer's ids, are built once, and have the same bytes whoever builds them."""

import hashlib
import os
import random
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlm_tpu import UserError, console, storage
from mlm_tpu.cache import Cache
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.readers import pieces
from mlm_tpu.readers.corpus import Corpus, content_hash
from mlm_tpu.store import blocks
from mlm_tpu.store.building import part_plans, part_writer
from mlm_tpu.store.building.builder import PartBuilder
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer
from tests.store.part_reading import part_files, stored_blocks, stored_ids, stored_summary
from tests.support import sentences, write_lines


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def builder(cache, tokenizers):
    def builder(*files, tokenizer=tokenizers["bert"], cache=cache, **options):
        return PartBuilder(Corpus("key", list(files), ReadingOptions(**options)), tokenizer, cache)

    return builder


@pytest.fixture
def tokenized(monkeypatch):
    """Makes shards small, and lists the records that are tokenized."""
    monkeypatch.setattr(part_writer, "SHARD_CHARACTERS", 5000)
    records = []
    encode_flat = Tokenizer.encode_flat

    def spy(self, texts):
        records.extend(texts)
        return encode_flat(self, texts)

    monkeypatch.setattr(Tokenizer, "encode_flat", spy)
    return records


def total_counts(parts):
    return sum((part.counts for part in parts), Counter())


def wait_until_digests_are_cached():
    """The digest of a file that changed a moment ago is not cached."""
    time.sleep(0.1)


@pytest.mark.usefixtures("tokenized")
@pytest.mark.parametrize("arch", ["bert", "t5"])
def test_many_shards_give_back_the_tokenizers_ids_and_the_texts_counts(builder, cache, corpus, tokenizers, arch):
    [part] = builder(corpus, tokenizer=tokenizers[arch]).parts()
    assert len(part.shards) > 3

    lines = sentences(400)
    expected = [tokenizers[arch].backend.encode(line, add_special_tokens=False).ids for line in lines]
    assert stored_ids(cache, [part]) == expected
    assert stored_summary(cache, [part], "hashes") == list(map(content_hash, lines))
    assert sum(shard.tokens for shard in part.shards) == sum(map(len, expected))
    text = "".join(lines)
    words = len(corpus.read_text().split())
    assert part.counts == Counter(text, read=400, words=words, bytes=len(text), characters=len(text))
    assert part.notes == ["text, one record per line"]


def test_blocks_are_as_full_as_their_limits_allow_in_the_smallest_dtype(builder, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_RECORDS", 4)
    monkeypatch.setattr(blocks, "MAX_BLOCK_BYTES", 10)
    lengths = [[1, 1, 1, 1], [1, 9], [3], [25], [5, 4], [2]]
    file = write_lines(tmp_path / "a.txt", ["A" * length for block in lengths for length in block])
    stored = stored_blocks(cache, builder(file, tokenizer=load_tokenizer("dna")).parts())
    assert [block.lengths.tolist() for block in stored] == lengths
    assert {block.values.dtype for block in stored} == {np.dtype(np.uint8)}


def test_residues_are_looked_up_as_the_pipeline_encodes_them():
    rng = random.Random(0)
    records = ["".join(rng.choices("ACGTUJacgtx* \t?", k=rng.randrange(4))) for _ in range(300)]
    for tokenizer in map(load_tokenizer, ["protein", "dna"]):
        expected = [tokenizer.backend.encode(record, add_special_tokens=False).ids for record in records]
        ids, lengths = tokenizer.encode_flat(records)
        assert lengths.tolist() == list(map(len, expected))
        assert ids.tolist() == [token_id for record in expected for token_id in record]


@pytest.mark.usefixtures("tokenized")
def test_the_bytes_do_not_depend_on_how_the_reader_chunks_records(builder, tmp_path, monkeypatch):
    file = write_lines(tmp_path / "a.txt", [f"\x01{line}" for line in sentences(200)])
    builder(file, cache=Cache(tmp_path / "whole")).parts()

    def read_singly(*arguments):
        for chunk in pieces.read_piece(*arguments):
            for record, place in zip(chunk.records, chunk.places, strict=True):
                yield chunk._replace(records=[record], places=[place], labels=None)

    monkeypatch.setattr(part_writer, "read_piece", read_singly)
    builder(file, cache=Cache(tmp_path / "singly")).parts()
    assert part_files(tmp_path / "singly") == part_files(tmp_path / "whole")


def test_groups_stay_with_their_records_when_others_are_dropped(builder, cache, tmp_path):
    file = write_lines(tmp_path / "a.csv", ["text,clone", "AC,x", "DROP,y", "**,z", "GG,", "TT,x"])
    hook = write_lines(tmp_path / "hook.py", ["def f(text): return None if text == 'DROP' else text + '*'"])
    options = {"tokenizer": load_tokenizer("dna"), "column": "text", "transform": f"{hook}:f"}

    parts = builder(file, holdout_by="clone", **options).parts()
    assert stored_summary(cache, parts, "hashes") == list(map(content_hash, ["AC*", "GG*", "TT*"]))
    assert stored_summary(cache, parts, "groups") == list(map(content_hash, ["x", "", "x"]))
    assert [total_counts(parts)[key] for key in ("read", "dropped", "without_tokens")] == [5, 1, 1]

    by_file = stored_summary(cache, builder(file, holdout_by="file", **options).parts(), "groups")
    assert by_file == [content_hash(hashlib.sha256(file.read_bytes()).hexdigest())] * 3


def test_saved_ids_are_stored_checked_and_hashed_by_their_values(builder, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(part_writer, "SHARD_CHARACTERS", 40)
    rows = [[4, 5], [0, 6, 7, 2], [4, 99], [5], [0, 4, 5]]
    pq.write_table(pa.table({"input_ids": rows}), tmp_path / "a.parquet")
    parts = builder(
        tmp_path / "a.parquet", tokenizer=load_tokenizer("dna"), column="input_ids", on_error="skip"
    ).parts()

    assert stored_ids(cache, parts) == [[4, 5], [6, 7], [5], [4, 5]]
    hashes = stored_summary(cache, parts, "hashes")
    assert [hashes.index(value) for value in hashes] == [0, 1, 2, 0]
    assert total_counts(parts) == Counter(read=4, skipped=1, special_tokens=3, given_tokens=7)


def test_max_records_counts_through_all_the_files(builder, cache, tmp_path):
    files = [write_lines(tmp_path / f"{seed}.txt", sentences(5, seed)) for seed in range(3)]
    [part] = builder(*files, max_records=7).parts()
    assert stored_summary(cache, [part], "hashes") == list(map(content_hash, sentences(5, 0) + sentences(2, 1)))


@pytest.mark.parametrize(
    ("lines", "message"), [(["", " "], "key is empty.* only 2 blank line"), (["*"], "finds no token in key")]
)
def test_a_corpus_without_a_token_is_refused_every_time(builder, tmp_path, lines, message):
    file = write_lines(tmp_path / "a.txt", lines)
    for _ in range(2):
        with pytest.raises(UserError, match=message):
            builder(file, tokenizer=load_tokenizer("dna")).parts()


def test_only_a_new_file_is_tokenized_and_not_a_moved_or_repeated_one(builder, corpus, tmp_path, tokenizers, tokenized):
    [part] = builder(corpus).parts()
    assert builder(corpus, tokenizer=tokenizers["t5"]).parts()[0].folder != part.folder

    tokenized.clear()
    moved = Path(shutil.copy(corpus, tmp_path / "moved.txt"))
    added, twin = (write_lines(tmp_path / name, sentences(10, seed=1)) for name in ("added.txt", "twin.txt"))
    parts = builder(added, moved, twin).parts()
    assert tokenized == sentences(10, seed=1)
    assert parts == [parts[0], part, parts[0]]


def test_many_small_files_share_parts_and_an_added_one_redoes_one_part(builder, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(part_plans, "MAX_UNGROUPED_SMALL_FILES", 50)
    monkeypatch.setattr(part_plans, "MEAN_GROUP_FILES", 16)
    monkeypatch.setattr(part_plans, "SMALL_FILE_BYTES", 100)
    lines = [f"moth {number}" for number in range(200)]
    lines[77] *= 20
    files = [write_lines(tmp_path / f"{number}.txt", [line]) for number, line in enumerate(lines)]

    before = builder(*files[1:]).parts()
    after = builder(*files).parts()
    assert 5 < len(after) < 30
    assert len([part for part in after if part not in before]) == 1
    assert stored_summary(cache, after, "hashes") == list(map(content_hash, lines))
    assert builder(files[77]).parts()[0] in after


def test_a_known_file_is_not_read_again(builder, corpus):
    wait_until_digests_are_cached()
    parts = builder(corpus).parts()
    with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as open_spy:
        assert builder(corpus).parts() == parts
    opened = [call.args[0] for call in open_spy.call_args_list]
    assert opened
    assert corpus not in opened


def test_an_edit_that_keeps_size_and_time_is_noticed(builder, tmp_path):
    file = write_lines(tmp_path / "a.txt", ["green moth"])
    wait_until_digests_are_cached()
    [part] = builder(file).parts()

    stat = file.stat()
    write_lines(file, ["small moth"])
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert builder(file).parts()[0].folder != part.folder


def test_an_interrupted_part_resumes_after_its_finished_shards(builder, cache, corpus, tmp_path, tokenized):
    hook = write_lines(tmp_path / "hook.py", ["seen = []", "def f(text): seen.append(text); return text"])
    [part] = builder(corpus, transform=f"{hook}:f", cache=Cache(tmp_path / "other")).parts()
    write_bytes = storage.write_bytes
    threads_before = set(threading.enumerate())

    def stop_at_the_fourth_shard(path, data):
        if path.name == "shard-00003.bin":
            write_bytes(path.with_name(f".{path.name}.0123abcd.draft"), data[:10])
            raise KeyboardInterrupt
        write_bytes(path, data)

    with mock.patch.object(storage, "write_bytes", stop_at_the_fourth_shard), pytest.raises(KeyboardInterrupt):
        builder(corpus, transform=f"{hook}:f").parts()

    resumed = builder(corpus, transform=f"{hook}:f")
    for thread in set(threading.enumerate()) - threads_before:  # The interrupted build does not wait for them.
        thread.join()
    tokenized.clear()
    assert resumed.parts() == [part]
    assert part_files(cache.root) == part_files(tmp_path / "other")
    unfinished = sentences(400)[sum(shard.records for shard in part.shards[:3]) :]
    assert sys.modules["mlm_tpu_hook_hook"].seen == unfinished
    assert sorted(tokenized) == sorted(unfinished)


def test_builders_that_race_tokenize_each_record_once(builder, corpus, tokenized):
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(PartBuilder.parts, [builder(corpus) for _ in range(3)])
    assert others == [first, first]
    assert len(tokenized) == 400


def test_hosts_take_even_shares_and_keep_no_local_copy(builder, tmp_path, tokenized):
    sizes = [120, 10, 10, 60, 10, 30, 60, 30, 10, 20]
    files = [write_lines(tmp_path / f"{seed}.txt", [f"moth {seed}"] * size) for seed, size in enumerate(sizes)]
    built_alone = builder(*files).parts()

    builders = [builder(*files, cache=Cache(tmp_path / f"host{host}", shared=tmp_path / "shared")) for host in range(3)]
    for host, host_builder in enumerate(builders):
        tokenized.clear()
        host_builder.write_share(host, hosts=3)
        assert len(tokenized) == 120

    tokenized.clear()
    assert [host_builder.parts() for host_builder in builders] == [built_alone] * 3
    assert not tokenized
    assert part_files(tmp_path / "shared") == part_files(tmp_path / "cache")
    assert not list(tmp_path.glob("host*/**/*.bin"))


def test_a_damaged_or_missing_shard_is_rebuilt_alone(builder, cache, corpus, tokenized):
    [part] = builder(corpus).parts()
    sound = part_files(cache.root)
    damaged, missing = part.shards[1:3]

    tokenized.clear()
    (cache.root / damaged.summary.file).write_bytes(b"damaged")
    builder(corpus).rebuild(damaged.summary.file)
    builder(corpus).rebuild("parts/of-another-corpus/shard-00000.bin")
    (cache.root / missing.summary.file).unlink()
    builder(corpus).parts()
    assert part_files(cache.root) == sound
    assert len(tokenized) == damaged.records + missing.records


def test_the_bar_moves_within_a_part_and_ends_at_its_total(builder, tmp_path, monkeypatch):
    files = [write_lines(tmp_path / f"{number}.txt", ["ACGT" * number]) for number in range(1, 31)]
    states = []
    bar = console.ProgressBar("title", sum(file.stat().st_size for file in files), 0)
    monkeypatch.setattr(console, "progress_bar", lambda *arguments, **options: nullcontext(bar))
    tokenize = part_writer.tokenize
    monkeypatch.setattr(part_writer, "tokenize", lambda *arguments: states.append(bar.done) or tokenize(*arguments))
    [_] = builder(*files, tokenizer=load_tokenizer("dna"), max_records=100).parts()
    assert any(0 < done < bar.total for done in states)
    assert bar.done == bar.total


def test_a_bar_in_a_log_tells_the_size_and_the_time_left():
    bar = console.ProgressBar("Tokenizing", 8_000_000_000, 0, in_bytes=True, started=time.monotonic() - 1000)
    assert str(bar) == "Tokenizing: 0% of 8.0 GB, 1000 s so far"
    bar.done = 6_400_000_000
    assert str(bar) == "Tokenizing: 80% of 8.0 GB, 1000 s so far, about 0:04:10 left"
