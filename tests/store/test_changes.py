"""The cache never lies: what it keeps under a key was made from what the key names."""

import os
import pickle
import sys

import pytest

from mlm_tpu import UserError
from mlm_tpu.cache import Cache
from mlm_tpu.readers import snapshots
from mlm_tpu.readers.corpus import Corpus, content_hash
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.store.building import part_writer
from mlm_tpu.store.building.builder import PartBuilder
from mlm_tpu.store.building.part_writer import PartWriter
from mlm_tpu.tokenization import training
from tests.store.part_reading import part_files, stored_summary
from tests.support import sentences, write_lines


@pytest.fixture
def build(tmp_path, tokenizers, monkeypatch):
    monkeypatch.setattr(part_writer, "SHARD_CHARACTERS", 5000)
    return lambda *files: PartBuilder(Corpus("key", files), tokenizers["bert"], Cache(tmp_path / "cache")).parts()


def edit_before_the_first_call(monkeypatch, owner, name, edit):
    original = getattr(owner, name)

    def patched(*arguments):
        monkeypatch.setattr(owner, name, original)
        edit()
        return original(*arguments)

    monkeypatch.setattr(owner, name, patched)


@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("moment", [(PartWriter, "write"), (part_writer, "tokenize"), (part_writer, "encode_shard")])
def test_a_file_that_changes_while_it_is_tokenized_poisons_no_store(build, tmp_path, monkeypatch, changed, moment):
    lines = [sentences(400, seed) for seed in range(2)]
    files = [write_lines(tmp_path / f"{seed}.txt", lines[seed]) for seed in range(2)]
    edit_before_the_first_call(monkeypatch, *moment, lambda: write_lines(files[changed], sentences(500, 9)))
    with pytest.raises(UserError, match=f"{changed}.txt changed while"):
        build(*files)

    write_lines(files[changed], lines[changed])
    hashes = stored_summary(Cache(tmp_path / "cache"), build(*files), "hashes")
    assert hashes == [content_hash(line) for line in lines[0] + lines[1]]


def test_a_file_that_changes_while_a_tokenizer_samples_it_leaves_no_tokenizer(tmp_path, monkeypatch):
    file = write_lines(tmp_path / "a.txt", sentences(50))
    edit_before_the_first_call(monkeypatch, training, "sample", lambda: write_lines(file, sentences(60)))
    recipe = training.TokenizerRecipe("bert", "bpe", 300)
    with pytest.raises(UserError, match="changed while"):
        training.train_or_reuse_tokenizer([Corpus("key", [file])], recipe, Cache(tmp_path))
    assert not list(tmp_path.glob("tokenizers/*/tokenizer.json"))


def test_an_edit_within_one_tick_of_the_clock_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_size_and_version", lambda file: (4, ["the same"]))
    monkeypatch.setattr(snapshots, "was_just_changed", lambda file: True)
    snapshot = snapshots.Snapshot(write_lines(tmp_path / "a.txt", ["one"]))
    snapshot.require_unchanged()
    write_lines(snapshot.file, ["two"])
    with pytest.raises(UserError, match="changed while"):
        snapshot.require_unchanged()


@pytest.mark.parametrize("pattern", ["part.json", "*.json"])
@pytest.mark.parametrize("damage", ["", "[]", "{}", '{"shards": 1}', "a digit"])
def test_a_damaged_description_is_written_again(build, corpus, tmp_path, pattern, damage):
    parts = build(corpus)
    sound = part_files(tmp_path / "cache")
    for file in tmp_path.glob(f"cache/parts/*/{pattern}"):
        file.write_text(file.read_text().replace('"words": ', '"words": 1') if damage == "a digit" else damage)
    for file in tmp_path.glob("cache/files/*"):
        file.write_text(damage)
    assert build(corpus) == parts
    assert part_files(tmp_path / "cache") == sound


def test_a_worker_refuses_a_hook_that_was_edited_since_it_was_fingerprinted(tmp_path):
    file = write_lines(tmp_path / "hook.py", ["def f(text): return text.upper()"])
    sent = pickle.dumps(Hook("data.transform", f"{file}:f"))
    assert pickle.loads(sent)("a", where=str) == "A"
    write_lines(file, ["def f(text): return text.lower()"])
    with pytest.raises(UserError, match="changed while"):
        pickle.loads(sent)


@pytest.fixture
def _fresh_modules():
    yield
    for name in [name for name in sys.modules if name.startswith("near_")]:
        del sys.modules[name]


@pytest.mark.usefixtures("_fresh_modules")
@pytest.mark.parametrize("is_module", [False, True])
@pytest.mark.parametrize(
    ("statement", "between"),
    [
        ("from near_a import W", {"near_a.py": "from near_word import W"}),
        (
            "from near_b.inner import W",
            {"near_b/inner.py": "from .deep import W", "near_b/deep.py": "from near_word import W"},
        ),
        ("import importlib; W = importlib.import_module('near_word').W", {}),
    ],
)
def test_an_edit_to_what_a_hook_imports_changes_its_result_and_its_fingerprint(
    tmp_path, monkeypatch, is_module, statement, between
):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(tmp_path)
    file = write_lines(tmp_path / "near_hook.py", [statement, "def f(text): return W + text"])
    for name, code in between.items():
        write_lines(tmp_path / name, [code])
    reference = "near_hook:f" if is_module else f"{file}:f"

    fingerprints = []
    for number, word in enumerate("ABA"):
        os.utime(write_lines(tmp_path / "near_word.py", [f"W = '{word}'"]), (1e9, 1e9))
        write_lines(tmp_path / "unrelated.py", [f"N = {number}"])
        hook = Hook("key", reference)
        assert hook("!", where=str) == f"{word}!"
        fingerprints.append(hook.fingerprint)
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


def test_a_hook_file_that_imports_through_its_package_is_fingerprinted_with_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_lines(tmp_path / "my_project" / "__init__.py", [])
    file = write_lines(tmp_path / "my_project" / "h.py", ["from my_project import sizes", "def f(): return sizes.N"])
    hooks = []
    for number in (1, 3):
        write_lines(tmp_path / "my_project" / "sizes.py", [f"N = {number}"])
        hooks.append(Hook("data.transform", f"{file}:f"))
        assert hooks[-1](where=str) == number
    assert hooks[0].fingerprint != hooks[1].fingerprint
