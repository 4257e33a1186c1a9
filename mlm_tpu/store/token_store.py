"""An opened token store, whatever its format: what batching and the statistics may ask of it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from mlm_tpu.storage import Location
from mlm_tpu.store.arrays import Hashes, Ints
from mlm_tpu.store.histograms import LengthHistogram
from mlm_tpu.store.records import Records

FORMAT = 2


class StoredSource(Protocol):
    """One source's records in one split, as numbered blocks in file order. Each block has at least one of them."""

    @property
    def blocks(self) -> int:
        """The number of blocks. It is 0 if the source has no record in the split."""

    @property
    def histogram(self) -> LengthHistogram:
        """Of all the records."""

    def read_histogram(self, blocks: Ints) -> LengthHistogram:
        """Of the records of these blocks. No token is read."""

    def load(self, blocks: Ints) -> Records:
        """The records of these blocks, block after block. Several threads may call it at once."""


@dataclass(frozen=True)
class TokenStore:
    """The tokenized sources of one split's files, less what the holdout and deduplication took."""

    folders: list[Location]  # Their names are digests of all that decides the store.
    counts: Counter[str]  # what was counted while the sources were read and tokenized, such as "words" and "skipped"
    notes: list[str]  # what the readers detected by themselves, such as a delimiter, for the user to check
    tokens: int  # of all the records that were read, whether or not they are kept
    kept: list[StoredSource]  # one for each source
    held_out: list[StoredSource] | None  # one for each source; None without any held-out record
    withheld: int  # records in neither: copies of held-out records, and what held-out groups have beyond the limit
    duplicates: int  # kept records that repeat an earlier one, whether or not deduplication then removed them
    read_hashes: Callable[[], Iterator[Hashes]]  # the text hashes of all the records that were read, some at a time
