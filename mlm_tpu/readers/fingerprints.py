"""Fingerprints of a corpus's content. They key the cache, and tell whether a resumed run has the same data."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.formats import format_from_extension
from mlm_tpu.readers.hf_datasets import HUB_PREFIX
from mlm_tpu.storage import Location

_MAX_BYTES_WITHOUT_PROGRESS_BAR = 64 << 20
# Upper bounds for one tick of a file system's clock
_COARSE_TICK_SECONDS = 2
_FINE_TICK_SECONDS = 0.05


def fingerprint(corpora: Sequence[Corpus], cache: Cache) -> str:
    """A digest of all that decides the records of these corpora. It does not depend on where their files are."""
    if len(corpora) == 1:
        return _corpus_fingerprint(corpora[0], cache)
    return digest([_corpus_fingerprint(corpus, cache) for corpus in corpora])


def file_digest(file: Location, cache: Cache) -> str:
    """The hash of a file's bytes, which the cache remembers for as long as the file is unchanged."""
    if str(file).startswith(HUB_PREFIX):  # The Hub has hashed it already.
        return file.fs.info(file.path)["blob_id"]  # type: ignore[union-attr]
    cached_digest = _cached_digest_path(file, cache)
    if cached_digest.exists():
        return cached_digest.read_text()

    may_cache = not _was_just_changed(file)
    with file.open("rb") as binary:
        # Local and fsspec files both have the `readinto` that BinaryIO does not declare.
        sha256 = hashlib.file_digest(binary, "sha256").hexdigest()  # type: ignore[call-overload]
    if may_cache:
        storage.write_text(cached_digest, sha256)
    return sha256


def _corpus_fingerprint(corpus: Corpus, cache: Cache) -> str:
    with ExitStack() as stack:
        if _bytes_to_hash(corpus, cache) > _MAX_BYTES_WITHOUT_PROGRESS_BAR:
            stack.enter_context(console.progress_bar(f"Hashing {corpus.key}"))
        # The extension counts, since it affects how a file is read.
        files = [[file_digest(file, cache), format_from_extension(file)] for file in corpus.files]
    options = corpus.options.model_dump(exclude_none=True, exclude={"transform"})
    transform = corpus.transform.fingerprint if corpus.transform else None
    return digest([files, options, transform])


def _bytes_to_hash(corpus: Corpus, cache: Cache) -> int:
    files_and_sizes = zip(corpus.files, corpus.sizes, strict=True)
    return sum(size for file, size in files_and_sizes if not _cached_digest_path(file, cache).exists())


def _cached_digest_path(file: Location, cache: Cache) -> Location:
    """Where the cache keeps the digest of this version of the file."""
    if isinstance(file, Path):
        stat = file.stat()
        version = [str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return cache.root / "files" / digest(version)
    # A bucket numbers each version of an object, and that number holds on a new host too.
    generation = file.fs.info(file.path).get("generation")
    root = cache.shared or cache.root
    return root / "files" / digest([str(file), generation])


def _was_just_changed(file: Location) -> bool:
    """Whether another edit could still fall in the same tick of the clock, and leave the file's times as they are."""
    if not isinstance(file, Path):
        return False
    changed_at = file.stat().st_ctime
    tick = _COARSE_TICK_SECONDS if changed_at.is_integer() else _FINE_TICK_SECONDS
    return time.time() - changed_at <= tick
