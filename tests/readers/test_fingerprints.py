import hashlib

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile
from upath import UPath

from mlm_tpu.cache import Cache
from mlm_tpu.readers.fingerprints import snapshot_digest
from mlm_tpu.readers.snapshots import Snapshot

CONTENT = bytes(range(256)) * 5000


class RangedFile(AbstractBufferedFile):
    """A file that is fetched in ranges, as the objects of a bucket are."""

    def _fetch_range(self, start, end):
        return CONTENT[start:end]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_files_digest_is_the_sha256_of_its_bytes(tmp_path, monkeypatch, is_remote):
    file = UPath(f"memory://{tmp_path.name}/a.txt") if is_remote else tmp_path / "a.txt"
    file.write_bytes(CONTENT)
    monkeypatch.setattr(MemoryFileSystem, "_open", lambda fs, path, **_: RangedFile(fs, path, block_size=100_000))
    assert snapshot_digest(Snapshot(file), Cache(tmp_path / "cache")) == hashlib.sha256(CONTENT).hexdigest()
