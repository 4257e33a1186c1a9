"""Fingerprints of a corpus's content. They key the cache, and tell whether a resumed run has the same data."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.formats import named_format
from mlm_tpu.readers.hf_datasets import HUB
from mlm_tpu.storage import Location

_QUICK_TO_HASH = 64 << 20


def fingerprint(corpora: Sequence[Corpus], cache: Cache) -> str:
    """Stands for the records of these sources, wherever their files lie."""
    if len(corpora) > 1:
        return digest([fingerprint([corpus], cache) for corpus in corpora])
    [corpus] = corpora
    with ExitStack() as stack:
        sizes = zip(corpus.files, corpus.sizes, strict=True)
        if sum(size for file, size in sizes if not _note(file, cache).exists()) > _QUICK_TO_HASH:
            stack.enter_context(console.progress_bar(f"Hashing {corpus.key}"))
        # An extension is part of how a file is read.
        files = [[file_digest(file, cache), named_format(file)] for file in corpus.files]
    options = corpus.options.model_dump(exclude_none=True, exclude={"transform"})
    return digest([files, options, corpus.transform and corpus.transform.fingerprint])


def file_digest(file: Location, cache: Cache) -> str:
    if str(file).startswith(HUB):  # The Hub has hashed it already.
        return file.fs.info(file.path)["blob_id"]  # type: ignore[union-attr]
    note = _note(file, cache)
    if note.exists():
        return note.read_text()
    settled, hasher = _has_settled(file), hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            hasher.update(block)
    if settled:
        storage.write_text(note, hasher.hexdigest())
    return hasher.hexdigest()


def _note(file: Location, cache: Cache) -> Location:
    """Where the digest of a file in this very state is remembered."""
    if isinstance(file, Path):
        stat = file.stat()
        return cache.root / "files" / digest([str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    # A bucket numbers each version of an object, and that holds on a new host too.
    return (cache.shared or cache.root) / "files" / digest([str(file), file.fs.info(file.path).get("generation")])


def _has_settled(file: Location) -> bool:
    """An edit within the same tick of the file system's clock would leave a file's times as they are."""
    if not isinstance(file, Path):
        return True
    changed = file.stat().st_ctime
    return time.time() - changed > (2 if changed.is_integer() else 0.05)
