"""Dividing a corpus into parts, and naming each after all that decides its bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

from mlm_tpu import storage
from mlm_tpu.cache import Cache, digest, read_checked_json, write_checked_json
from mlm_tpu.prefetch import map_in_threads
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.fingerprints import fingerprint, reading_key, snapshot_digest
from mlm_tpu.readers.formats import format_from_extension
from mlm_tpu.readers.pieces import Piece, cut_file
from mlm_tpu.storage import Location
from mlm_tpu.store.token_store import FORMAT
from mlm_tpu.tokenization.tokenizer import Tokenizer

# These decide where blocks end, so changing one is a new format.
SMALL_FILE_BYTES = 256 << 10
MAX_UNGROUPED_SMALL_FILES = 1000
MEAN_GROUP_BYTES = 4 << 20
MEAN_GROUP_FILES = 1024  # of files so small that they would be more


@dataclass(frozen=True)
class PartPlan:
    """What goes into a part."""

    folder: str  # from the cache's folder: "parts/KEY"
    pieces: list[Piece]
    file_digests: dict[Location, str]  # of the pieces' files

    @property
    def size(self) -> int:
        """In bytes of the corpus."""
        return sum(piece.size for piece in self.pieces)


def plan_parts(corpus: Corpus, tokenizer: Tokenizer, cache: Cache) -> list[PartPlan]:
    """The parts in file order. Identical files have the same folder."""
    digests = map_in_threads(partial(snapshot_digest, cache=cache), corpus.snapshots.values())
    file_digests = dict(zip(corpus.snapshots, digests, strict=True))
    pieces = find_pieces(corpus, cache)

    reading = reading_key(corpus)
    plans = []
    for group in _group_pieces(corpus, pieces, file_digests):
        contents = [
            [file_digests[piece.file], format_from_extension(piece.file), piece.start, piece.stop] for piece in group
        ]
        key = digest([FORMAT, contents, *reading, tokenizer.fingerprint])
        plans.append(PartPlan(f"parts/{key}", group, {piece.file: file_digests[piece.file] for piece in group}))
    return plans


def find_pieces(corpus: Corpus, cache: Cache) -> list[Piece]:
    """The pieces of all the files, in order. Cutting a remote file costs requests, so the cache remembers the cuts."""
    if not any(map(storage.is_remote, corpus.files)):
        return [piece for file in corpus.files for piece in cut_file(corpus, file)]

    entry = cache.home / "files" / digest(["pieces", FORMAT, fingerprint([corpus], cache)])
    remembered = read_checked_json(entry)
    if remembered:
        by_file = zip(corpus.files, remembered["pieces"], strict=True)
        return [Piece(file, start, stop) for file, ranges in by_file for start, stop in ranges]
    pieces_by_file = map_in_threads(partial(cut_file, corpus), corpus.files)
    write_checked_json(entry, {"pieces": [[[piece.start, piece.stop] for piece in own] for own in pieces_by_file]})
    return list(chain.from_iterable(pieces_by_file))


def _group_pieces(corpus: Corpus, pieces: list[Piece], file_digests: dict[Location, str]) -> Iterator[list[Piece]]:
    """The pieces of each part."""
    if corpus.options.max_records:  # The limit counts through all the files, so one reader must see them.
        yield pieces
        return
    groups_small_files = sum(size < SMALL_FILE_BYTES for size in corpus.sizes) > MAX_UNGROUPED_SMALL_FILES

    group: list[Piece] = []
    for piece in pieces:
        is_grouped = groups_small_files and corpus.snapshots[piece.file].size < SMALL_FILE_BYTES
        if group and not is_grouped:
            yield group
            group = []
        group.append(piece)
        if not is_grouped or _ends_group(file_digests[piece.file], piece.size):
            yield group
            group = []
    if group:
        yield group


def _ends_group(file_digest: str, size: int) -> bool:
    """Whether a group ends with this file. Its content alone decides, so an added file moves no other group's ends."""
    probability = max(size / MEAN_GROUP_BYTES, 1 / MEAN_GROUP_FILES)
    return int(digest(file_digest)[:8], 16) < probability * 2**32
