"""Stores of format 1, which only the runs that began with them still read."""

import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.cache import Cache
from mlm_tpu.commands.stages import run_data
from tests.support import ROOT, contents


@pytest.fixture
def store(tmp_path, monkeypatch):
    """One of the stores of the stored run, which is copied into the current folder."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "copy"))
    return min(Path("cache/stores").iterdir())


def first_batches():
    return list(islice(mlm_tpu.batches(mlm_tpu.load_config("my.yaml")), 3))


def test_a_damaged_or_newer_store_is_refused_and_the_remedy_gives_the_same_batches(store):
    expected = first_batches()
    (store / "shard-00000-00000.arrow").write_bytes(b"ARROW1")
    with pytest.raises(UserError, match=rf"{store.name} is damaged.*\nDelete that folder"):
        first_batches()

    (store / "store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        first_batches()

    shutil.rmtree(store)
    np.testing.assert_equal(first_batches(), expected)


def test_a_new_host_copies_the_stores_from_the_shared_cache(store, tmp_path, monkeypatch):
    expected = first_batches()
    cache = Cache(tmp_path / "host", shared=Path("cache").resolve())
    monkeypatch.setattr(run_data, "choose_cache", lambda *_: cache)
    np.testing.assert_equal(first_batches(), expected)
    assert contents(cache.root / "stores" / store.name).keys() == {"shard-00000-00000.arrow", "store.json"}
    assert not Path("cache/parts").exists()


def test_without_its_stores_a_run_maps_a_copy_of_the_new_one_from_the_shared_cache(store, tmp_path, monkeypatch):
    expected = first_batches()
    shutil.rmtree("cache/stores")
    cache = Cache(tmp_path / "host", shared=Path("cache").resolve())
    monkeypatch.setattr(run_data, "choose_cache", lambda *_: cache)
    np.testing.assert_equal(first_batches(), expected)

    shards = {name: data for name, data in contents(cache.shared / "parts").items() if name.endswith(".bin")}
    assert len(shards) == 2
    assert shards.items() <= contents(cache.root / "parts").items()
    assert not (cache.root / "blocks").exists()
