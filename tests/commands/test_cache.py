"""`cache list` and `cache remove`, on caches that the builders wrote."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from mlm_tpu.cache import Cache, locked
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.store.building.builder import PartBuilder
from mlm_tpu.store.building.workers import Workers
from mlm_tpu.store.opening import StoreOpener
from tests.support import ROOT, contents, sentences, tiny_arguments, write_lines

ONE_PROCESS = Workers(processes=1)
PROGRAM = f"programs/jit_step-{'ab' * 32}-cache"
BLOCK = "blocks/00ff00ff00ff00ff-5"
FOREIGN = ["notes.txt", "stores/notes.txt", "parts/list/a.txt", "programs/main.py", "files/a.txt", "blocks/a.txt"]


@pytest.fixture(scope="module")
def original(tmp_path_factory, tokenizers):
    """Stores of the files a+b and b+c, a part of d, the first release's entries, and files of the user's."""
    folder = tmp_path_factory.mktemp("original")
    cache = Cache(folder / "cache")
    shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "cache", cache.root)
    files = {name: write_lines(folder / f"{name}.txt", sentences(20, seed)) for seed, name in enumerate("abcd")}
    for names in ("ab", "bc"):
        corpus = Corpus("data.train", [files[name] for name in names], name=names)
        StoreOpener([corpus], tokenizers["bert"], cache, workers=ONE_PROCESS).open()
    PartBuilder(Corpus("data.train", [files["d"]]), tokenizers["bert"], cache, ONE_PROCESS).parts()
    for name in [PROGRAM, BLOCK, f"checks/{'0' * 32}", *FOREIGN]:
        write_lines(cache.root / name, ["1234"])
    return cache.root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "cache")


@pytest.fixture
def listing(command, root):
    return lambda: json.loads(command("cache", "list", "--cache-dir", root, "--json").out)


@pytest.fixture
def remove(command, root):
    return lambda *names, status=0: command("cache", "remove", *names, "--cache-dir", root, status=status)


def stored(root):
    return {name: data for name, data in contents(root).items() if not name.endswith(".lock")}


def store_of(listing, source):
    [store] = [entry for entry in listing()["entries"] if entry.get("sources") == [source]]
    return store


def parts_of(root, store):
    return json.loads((root / store["name"] / "store.json").read_text())["parts"]


def test_the_list_has_each_entry_and_counts_each_byte_once(listing, root, tokenizers):
    listed = listing()
    kinds = [entry["kind"] for entry in listed["entries"]]
    assert kinds == ["stores"] * 4 + ["unfinished-parts", "tokenizers", "programs", "blocks", "metadata"]
    assert listed["bytes"] == sum(len(data) for name, data in stored(root).items() if name not in FOREIGN)
    assert sorted(entry["records"] for entry in listed["entries"] if entry.get("format") == 1) == [10, 30]

    store = store_of(listing, "ab")
    records = sentences(20, 0) + sentences(20, 1)
    assert store["records"] == len(records)
    assert store["tokens"] == sum(map(len, tokenizers["bert"].encode(records)))
    folders = (store["name"], *parts_of(root, store))
    assert store["bytes"] == sum(len(data) for name, data in stored(root).items() if name.startswith(folders))


def test_a_name_from_the_table_removes_the_store_and_the_parts_that_no_other_lists(command, listing, remove, root):
    first = store_of(listing, "ab")
    only_its_own = set(parts_of(root, first)) - set(parts_of(root, store_of(listing, "bc")))
    assert len(only_its_own) == 1
    gone = (first["name"], *only_its_own)
    expected = {name: data for name, data in stored(root).items() if not name.startswith(gone)}

    [line] = [line for line in command("cache", "list", "--cache-dir", root).out.splitlines() if "ab: 40 rec" in line]
    remove(line.split()[0])
    assert stored(root) == expected
    assert not any((root / name).exists() for name in gone)


def test_removing_unfinished_parts_keeps_those_of_the_stores(listing, remove, root):
    listed = {part for source in ("ab", "bc") for part in parts_of(root, store_of(listing, source))}
    remove("unfinished-parts")
    assert {f"parts/{file.parent.name}" for file in root.glob("parts/*/part.json")} == listed


def test_removing_every_kind_leaves_only_the_users_files(command, remove, root, tmp_path):
    outside = write_lines(tmp_path / "outside" / "store.json", ["{}"])
    (root / "stores" / ("e" * 32)).symlink_to(outside.parent)
    remove("stores", "unfinished-parts", "tokenizers", "programs", "blocks", "metadata")
    assert outside.exists()
    (root / "stores" / ("e" * 32)).unlink()
    assert sorted(stored(root)) == sorted(FOREIGN)
    assert "is empty" in command("cache", "list", "--cache-dir", root).out


@pytest.mark.parametrize("name", ["", "s", "stores/", "7cb", "..", "stores/../..", "/", "*", "notes.txt", "parts"])
def test_an_unknown_name_removes_nothing(remove, root, name):
    before = stored(root)
    assert "has nothing named" in remove("programs", name, status=2).err
    assert stored(root) == before


def test_an_ambiguous_prefix_removes_nothing_and_a_longer_one_does(remove, root):
    twin = write_lines(root / "tokenizers" / f"7cb3{'0' * 28}" / "tokenizer.json", ["{}"])
    before = stored(root)
    assert "could be any of stores/7cb3fd79" in remove("7cb3", status=2).err
    assert stored(root) == before
    remove("7cb30")
    assert before.keys() - stored(root).keys() == {str(twin.relative_to(root))}


@pytest.mark.parametrize("being_built", ["stores/" + "1" * 32, "parts/" + "1" * 32])
def test_no_part_is_removed_while_a_store_is_being_built(listing, remove, root, being_built):
    before = stored(root)
    with locked(root / being_built):
        for name in ("unfinished-parts", store_of(listing, "ab")["name"]):
            assert "Another process is writing" in remove("programs", name, status=2).err
        assert stored(root) == before
        remove("programs")
    assert PROGRAM not in stored(root)


def test_a_tokenizer_is_removed_only_once_its_builder_has_gone(remove, root):
    draft = write_lines(root / "tokenizers" / f".{'2' * 32}.0123abcd.draft" / "tokenizer.json", ["{"])
    with locked(root / "tokenizers" / ("2" * 32)):
        remove("tokenizers", status=2)
    assert draft.exists()
    remove("tokenizers")
    assert not draft.parent.exists()


@pytest.mark.parametrize("text", [None, "{", "[]", '{"format": 2, "parts": 7}', '{"parts": ["../outside"]}'])
def test_a_store_without_a_sound_description_is_listed_and_removed(listing, remove, root, text):
    outside = write_lines(root.parent / "outside" / "a.txt", ["a"])
    name = store_of(listing, "ab")["name"]
    (root / name / "store.json").unlink()
    if text:
        (root / name / "store.json").write_text(text)
    [entry] = [entry for entry in listing()["entries"] if entry["name"] == name]
    assert entry["description"].startswith("damaged" if text else "unfinished")
    remove(name)
    assert not (root / name).exists()
    assert outside.exists()


@pytest.mark.slow
def test_cache_alone_lists_the_users_cache_without_jax(root, monkeypatch):
    root.rename(root.with_name("mlm_tpu"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(root.parent))
    script = "import sys; sys.modules['jax'] = None; from mlm_tpu.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "cache"], capture_output=True, text=True, cwd=ROOT)
    assert "bc: 40 records" in done.stdout, done.stderr


def test_all_that_prepare_writes_can_be_removed(command, tmp_path):
    train, validation = (write_lines(tmp_path / f"{seed}.txt", sentences(30, seed)) for seed in range(2))
    root = tmp_path / "cache"
    command(
        "prepare", *tiny_arguments(train, tmp_path / "run", f"data.validation={validation}", f"data.cache_dir={root}")
    )
    command("cache", "remove", "stores", "tokenizers", "metadata", "--cache-dir", root)
    assert not stored(root)


def test_labelled_data_leaves_no_store_and_all_that_it_leaves_can_be_removed(command, tmp_path, tokenizers):
    tokenizers["bert"].save(tmp_path / "tokenizer")
    rows = write_lines(tmp_path / "rows.csv", ["text,y", *(f"{text},{len(text) % 2}" for text in sentences(30))])
    root = tmp_path / "cache"
    root.mkdir()
    settings = [f"data.train={rows}", "data.label=y", f"tokenizer.source={tmp_path / 'tokenizer'}"]
    command("prepare", "finetune", *settings, f"output_dir={tmp_path / 'run'}", f"data.cache_dir={root}")
    assert "stores/" not in command("cache", "list", "--cache-dir", root).out
    command("cache", "remove", "metadata", "--cache-dir", root)
    assert not stored(root)


def test_a_store_is_removed_by_the_path_that_prepare_prints(listing, remove, root):
    store = store_of(listing, "ab")["name"]
    remove(f"{root}/{store}/")
    assert not (root / store).exists()


def test_a_mistyped_folder_is_not_called_empty(command, tmp_path):
    assert "There is no folder" in command("cache", "list", "--cache-dir", tmp_path / "typo", status=2).err


def test_a_damaged_tokenizer_is_refused_with_a_command_that_helps(command, corpus, tmp_path):
    arguments = ["prepare", *tiny_arguments(corpus, tmp_path / "run", f"data.cache_dir={tmp_path}/my cache")]
    command(*arguments)
    [file] = tmp_path.glob("my cache/tokenizers/*/tokenizer.json")
    file.write_text("{")
    remedy = command(*arguments, status=2).err.split("`")[1]
    command(*shlex.split(remedy)[1:])
    command(*arguments)
