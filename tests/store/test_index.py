import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mlm_tpu.cache import Cache
from mlm_tpu.errors import UserError
from mlm_tpu.readers.corpus import Corpus, content_hash
from mlm_tpu.store import index, opening
from mlm_tpu.store.blocks import TEXT, Field, decode_block
from mlm_tpu.store.building.workers import Workers
from mlm_tpu.store.fetching.files import StoreFiles
from mlm_tpu.store.indexing import writer
from mlm_tpu.store.opening import StoreOpener
from mlm_tpu.store.parts import Part, encode_shard
from tests.support import sentences, write_lines

LINES = sorted(set(sentences(150)))
# Each file has blocks of its own. The second is all copies, and the third has some.
FILES = [LINES[:40], LINES[:10], LINES[30:70], LINES[70:]]


@pytest.fixture
def tokenize(tokenizers):
    return lambda lines: [tokenizers["bert"].encode_flat([line])[0].tolist() for line in lines]


@pytest.fixture
def opener(tmp_path, tokenizers):
    """An opener for sources, each of which is the lines of its files."""

    def make(*sources, cache=None, arch="bert", **options):
        corpora = []
        for number, files in enumerate(sources):
            paths = [tmp_path / f"{number}-{place}.txt" for place in range(len(files))]
            for path, lines in zip(paths, files, strict=True):
                if not path.exists():
                    write_lines(path, lines)
            corpora.append(Corpus("data.train", paths, name=f"source {number}"))
        cache = cache or Cache(tmp_path / "cache")
        return StoreOpener(corpora, tokenizers[arch], cache, workers=Workers(processes=1), **options)

    return make


@pytest.fixture
def reads(monkeypatch):
    """The extents of each call of `StoreFiles.read`."""
    calls = []
    read = StoreFiles.read

    def recording_read(self, extents, **options):
        calls.append(extents)
        return read(self, extents, **options)

    monkeypatch.setattr(StoreFiles, "read", recording_read)
    return calls


def tokens_of(source, blocks=None):
    records = source.load(np.arange(source.blocks) if blocks is None else np.array(blocks, np.int64))
    return [records.read(records.starts[[row]], records.lengths[[row]]).tolist() for row in range(len(records))]


def lengths_in(histogram):
    return np.repeat(histogram.lengths, histogram.counts).tolist()


def everything_in(store):
    sources = store.kept + store.held_out
    return {
        "tokens": [tokens_of(source) for source in sources],
        "histograms": [lengths_in(source.histogram) for source in sources],
        "block histograms": [lengths_in(source.read_histogram(np.array([0, 0]))) for source in sources],
        "hashes": np.concatenate(list(store.read_hashes())).tolist(),
        "counts": [store.counts, store.notes, store.tokens, store.withheld, store.duplicates],
    }


def held_out_lines(share):
    smallest = sorted(LINES, key=content_hash)[: round(share * len(LINES))]
    return sorted(smallest)


@pytest.mark.parametrize("deduplicate", [False, True])
def test_a_store_has_each_record_in_its_split_in_file_order(opener, tokenize, deduplicate, monkeypatch):
    monkeypatch.setattr(writer, "_FILE_BYTES", 300)
    monkeypatch.setattr(writer, "_HISTOGRAMS_PER_SUM", 2)
    monkeypatch.setattr(writer, "MAX_BLOCK_RECORDS", 7)
    monkeypatch.setattr(index, "_BATCH_EXTENTS", 3)
    store = opener(FILES, holdout=0.2, deduplicate=deduplicate).open()

    lines = [line for file in FILES for line in file]
    held_out = held_out_lines(0.2)
    remaining = [line for line in lines if line not in held_out]
    kept = list(dict.fromkeys(remaining)) if deduplicate else remaining
    for source, expected in [(store.kept[0], tokenize(kept)), (store.held_out[0], tokenize(held_out))]:
        assert tokens_of(source) == expected
        assert lengths_in(source.histogram) == sorted(map(len, expected))
    assert store.kept[0].blocks == (3 if deduplicate else 4)
    assert store.held_out[0].blocks == -(-len(held_out) // 7)
    assert store.withheld == len(lines) - len(remaining) - len(held_out)
    assert store.duplicates == len(remaining) - len(set(remaining))
    assert store.tokens == sum(map(len, tokenize(lines)))
    assert store.counts["read"] == len(lines)
    assert np.concatenate(list(store.read_hashes())).tolist() == [content_hash(line) for line in lines]


@pytest.mark.parametrize("blocks", [[], [1], [2, 0], [1, 1, 1], [2, 1, 0]])
def test_any_blocks_load_in_their_order_and_agree_with_their_histogram(opener, tokenize, blocks, reads, monkeypatch):
    monkeypatch.setattr(index, "_ENTRIES_PER_READ", 2)
    source = opener(FILES, deduplicate=True).open().kept[0]
    lines_of_blocks = [LINES[:40], LINES[40:70], LINES[70:]]
    expected = tokenize([line for block in blocks for line in lines_of_blocks[block]])

    reads.clear()
    assert lengths_in(source.read_histogram(np.array(blocks, np.int64))) == sorted(map(len, expected))
    assert not [extent for call in reads for extent in call if extent.file.startswith("parts/")]

    reads.clear()
    assert tokens_of(source, blocks) == expected
    [extents] = reads
    assert len(extents) == len(blocks) + blocks.count(1)  # Only that block has exclusions, and needs its entry.


def test_the_holdout_depends_on_neither_order_nor_tokenizer(opener, tokenizers):
    store = opener([LINES[::-1]], arch="t5", holdout=0.1).open()
    expected = [tokenizers["t5"].encode_flat([line])[0].tolist() for line in held_out_lines(0.1)]
    assert tokens_of(store.held_out[0]) == expected[::-1]


def test_evaluation_reads_no_block_of_the_corpus(opener, reads):
    store = opener(FILES, holdout=0.2).open()
    reads.clear()
    tokens_of(store.held_out[0])
    assert {extent.file.split("/")[0] for call in reads for extent in call} == {"stores"}


def test_a_source_may_lose_all_its_records(opener, tokenize):
    store = opener([LINES], [LINES[:5]], deduplicate=True).open()
    assert tokens_of(store.kept[0]) == tokenize(LINES)
    assert store.kept[1].blocks == store.kept[1].histogram.records == 0
    assert store.held_out is None


def test_other_splits_are_another_store_of_the_same_parts(opener):
    settings = [{}, {"holdout": 0.0}, {"holdout": 0.1}, {"deduplicate": True}]
    folders = [opener(FILES, **options).open().folders[0] for options in settings]
    assert folders[0] == folders[1]
    assert len(set(folders)) == 3

    descriptions = [json.loads((folder / "store.json").read_text()) for folder in folders]
    assert len(descriptions[0]["parts"]) == len(FILES)
    assert all(description["parts"] == descriptions[0]["parts"] for description in descriptions)


def test_a_complete_store_is_opened_with_one_read_and_without_its_parts(opener, reads, monkeypatch):
    opener(FILES, [LINES], holdout=0.1).open()
    monkeypatch.setattr(opening, "PartBuilder", lambda *_: object())
    reads.clear()

    complete = opener(FILES, [LINES], holdout=0.1)
    complete.write_share(0, 2)
    complete.open()
    [extents] = reads
    assert len({extent.file for extent in extents}) == 1


def test_openers_that_race_index_once(opener, monkeypatch):
    indexed = []

    def write_index(*arguments, **options):
        indexed.append(arguments[0])
        writer.write_index(*arguments, **options)

    monkeypatch.setattr(opening, "write_index", write_index)
    openers = [opener(FILES) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        stores = list(threads.map(StoreOpener.open, openers))
    assert indexed == stores[0].folders


def test_a_file_that_changed_is_refused_though_its_store_is_complete(opener, tmp_path):
    opener([LINES]).open()
    late = opener([LINES])
    write_lines(tmp_path / "0-0.txt", ["other"])
    with pytest.raises(UserError, match="changed while the data was being prepared"):
        late.open()


def overwrite(file, share):
    """Change the byte that is this share of the way through a file."""
    data = bytearray(file.read_bytes())
    data[int(share * (len(data) - 1))] ^= 1
    file.write_bytes(data)


STORE_FILES = ["stores/*/store.json", "stores/*/tables-*", "stores/*/entries-*", "stores/*/held-out-*", "parts/*/*.bin"]


@pytest.mark.parametrize("pattern", STORE_FILES)
def test_overwritten_bytes_of_a_local_store_are_built_again(opener, tmp_path, pattern):
    expected = everything_in(opener([LINES], holdout=0.1).open())
    [file] = (tmp_path / "cache").glob(pattern)
    original = file.read_bytes()
    for share in (0, 0.3, 0.7, 1):
        overwrite(file, share)
        assert everything_in(opener([LINES], holdout=0.1).open()) == expected
        assert file.read_bytes() == original


@pytest.mark.parametrize("pattern", STORE_FILES)
def test_overwritten_bytes_of_a_shared_store_are_refused_until_the_file_is_deleted(opener, tmp_path, pattern):
    def read_on(host):
        cache = Cache(root=tmp_path / host, shared=tmp_path / "shared")
        return everything_in(opener([LINES], holdout=0.1, cache=cache).open())

    expected = read_on("first")
    [file] = (tmp_path / "shared").glob(pattern)
    overwrite(file, 0.5)
    with pytest.raises(UserError, match=f"{file} is damaged.*\nDelete"):
        read_on("second")
    file.unlink()
    assert read_on("second") == expected


def test_an_open_store_outlives_its_cache_and_an_overwritten_table(opener, tmp_path):
    store = opener(FILES, holdout=0.1, deduplicate=True).open()
    expected = everything_in(store)
    [tables] = store.folders[0].glob("tables-*")
    with tables.open("r+b") as file:
        file.write(bytes(tables.stat().st_size))
    shutil.rmtree(tmp_path / "cache")
    assert everything_in(store) == expected


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 2}', '{"format": 1}', "another store's"])
def test_a_local_store_json_that_is_not_this_stores_is_built_again(opener, text):
    file = opener([LINES]).open().folders[0] / "store.json"
    original = file.read_text()
    if text == "another store's":
        text = (opener([LINES], holdout=0.5).open().folders[0] / "store.json").read_text()
    file.write_text(text)
    assert opener([LINES]).open().held_out is None
    assert file.read_text() == original


def test_a_later_format_is_refused(opener):
    file = opener([LINES]).open().folders[0] / "store.json"
    file.write_text('{"format": 3}')
    with pytest.raises(UserError, match=r"has format 3.*\nUpgrade"):
        opener([LINES]).open()


def test_a_held_out_record_keeps_all_its_fields(tmp_path):
    text = Field(np.arange(10, dtype=np.uint16), np.array([1, 2, 3, 4]))
    labels = Field(np.array([0.5, 1.5, 2.5], np.float32), np.array([1, 0, 0, 2]))
    hashes = np.array([9, 1, 8, 2], np.uint64)
    data, shard = encode_shard("shard", [{TEXT: text, "labels": labels}], hashes, np.empty(0, np.uint64))
    (tmp_path / "shard").write_bytes(data)
    source = writer.SourceParts("", [Part("", [shard], Counter(), [])])
    files = StoreFiles(Cache(tmp_path), rebuild=None)
    folder = tmp_path / "stores" / "key"
    writer.write_index(folder, [source], files, tmp_path / "scratch", holdout=0.5, deduplicate=False)

    held_out = decode_block((folder / "held-out-00000.bin").read_bytes())
    assert [array.tolist() for array in held_out[TEXT]] == [[1, 2, 6, 7, 8, 9], [2, 4]]
    assert [array.tolist() for array in held_out["labels"]] == [[1.5, 2.5], [0, 2]]
