"""Fingerprints of a corpus's content. They key the cache, and tell whether a resumed run has the same data."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.formats import format_from_extension
from mlm_tpu.readers.hf_datasets import HUB_PREFIX
from mlm_tpu.readers.snapshots import Snapshot, sha256, was_just_changed
from mlm_tpu.storage import Location

_MAX_BYTES_WITHOUT_PROGRESS_BAR = 64 << 20
_SHA256 = re.compile(rb"[0-9a-f]{64}")


def fingerprint(corpora: Sequence[Corpus], cache: Cache) -> str:
    """A digest of all that decides the records of these corpora. It does not depend on where their files are."""
    if len(corpora) == 1:
        return _corpus_fingerprint(corpora[0], cache)
    return digest([_corpus_fingerprint(corpus, cache) for corpus in corpora])


def file_digest(file: Location, cache: Cache) -> str:
    """The hash of a file's bytes, which the cache remembers for as long as the file is unchanged."""
    return snapshot_digest(Snapshot(file), cache)


def snapshot_digest(snapshot: Snapshot, cache: Cache) -> str:
    """The hash of the bytes that a file had at its snapshot."""
    file = snapshot.file
    if str(file).startswith(HUB_PREFIX):  # The Hub has hashed it already.
        return file.fs.info(file.path)["blob_id"]  # type: ignore[union-attr]
    entry = _cached_digest_path(snapshot, cache)
    with suppress(FileNotFoundError):
        cached = entry.read_bytes()
        if _SHA256.fullmatch(cached):  # A damaged entry is written anew.
            return cached.decode()

    snapshot.require_unchanged()
    may_cache = not was_just_changed(file)
    content_digest = sha256(file)
    snapshot.require_unchanged()
    if may_cache:
        storage.write_text(entry, content_digest)
    return content_digest


def _corpus_fingerprint(corpus: Corpus, cache: Cache) -> str:
    with ExitStack() as stack:
        if _bytes_to_hash(corpus, cache) > _MAX_BYTES_WITHOUT_PROGRESS_BAR:
            stack.enter_context(console.progress_bar(f"Hashing {corpus.key}"))
        # The extension counts, since it affects how a file is read.
        files = [[snapshot_digest(corpus.snapshots[file], cache), format_from_extension(file)] for file in corpus.files]
    options = corpus.options.model_dump(exclude_none=True, exclude={"transform"})
    transform = corpus.transform.fingerprint if corpus.transform else None
    return digest([files, options, transform])


def _bytes_to_hash(corpus: Corpus, cache: Cache) -> int:
    snapshots = corpus.snapshots.values()
    return sum(snapshot.size for snapshot in snapshots if not _cached_digest_path(snapshot, cache).exists())


def _cached_digest_path(snapshot: Snapshot, cache: Cache) -> Location:
    """Where the cache keeps the digest of this version of the file."""
    root = cache.root if isinstance(snapshot.file, Path) else cache.shared or cache.root
    return root / "files" / digest([str(snapshot.file), *snapshot.version])
