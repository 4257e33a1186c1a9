"""The cache never lies: what it keeps under a key was made from what the key names."""

import json
import os
import sys

import pytest

from mlm_tpu import UserError
from mlm_tpu.cache import Cache
from mlm_tpu.readers import snapshots
from mlm_tpu.readers.corpus import Corpus, content_hash
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.store.format_1 import builder, shards
from mlm_tpu.store.format_1.builder import StoreBuilder
from mlm_tpu.store.format_1.token_store import TokenStore
from mlm_tpu.tokenization import training
from tests.support import sentences, write_lines


@pytest.fixture
def build(tmp_path, tokenizers, monkeypatch):
    monkeypatch.setattr(builder, "MIN_SHARD_CHARACTERS", 5000)
    return lambda *files: StoreBuilder(Corpus("key", files), tokenizers["bert"], Cache(tmp_path / "cache")).folder()


def edit_before_the_first_call(monkeypatch, owner, name, edit):
    original = getattr(owner, name)

    def patched(*arguments):
        monkeypatch.setattr(owner, name, original)
        edit()
        return original(*arguments)

    monkeypatch.setattr(owner, name, patched)


@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("moment", [(StoreBuilder, "_write_part"), (shards, "encode"), (StoreBuilder, "_write_shard")])
def test_a_file_that_changes_while_it_is_tokenized_poisons_no_store(build, tmp_path, monkeypatch, changed, moment):
    lines = [sentences(400, seed) for seed in range(2)]
    files = [write_lines(tmp_path / f"{seed}.txt", lines[seed]) for seed in range(2)]
    edit_before_the_first_call(monkeypatch, *moment, lambda: write_lines(files[changed], sentences(500, 9)))
    with pytest.raises(UserError, match=f"{changed}.txt changed while"):
        build(*files)

    write_lines(files[changed], lines[changed])
    assert TokenStore(build(*files)).hashes.tolist() == [content_hash(line) for line in lines[0] + lines[1]]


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


@pytest.mark.parametrize("damage", ["", "[]", "{}", '{"format": 1}', '{"format": 1, "shards": 1}'])
def test_a_damaged_index_is_rebuilt_or_refused_with_a_remedy(build, corpus, tmp_path, damage):
    folder = build(corpus)
    sound = json.loads((folder / "store.json").read_text())
    for file in [*folder.glob("*.json"), *tmp_path.glob("cache/files/*")]:
        file.write_text(damage)
    assert build(corpus) == folder
    with pytest.raises(UserError, match=r"is damaged.*\nDelete that folder"):
        TokenStore(folder)

    (folder / "store.json").unlink()
    assert json.loads((build(corpus) / "store.json").read_text()) == sound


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
