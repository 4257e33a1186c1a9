"""The holdout and deduplication: which of a store's records are trained on, and which are evaluated.

Only hashes decide, so the split depends on neither the seed, the tokenizer nor the order of the files. Records are
held out in groups: the copies of one text, or with `data.holdout_by` the records of one file or one column value.
Runs of format 1 are resumed from these splits, so the rules must stay those of `format_1.splits`.

The hashes go to disk in ranges, and DuckDB queries one range at a time: all the copies of a text are in the same one.
Over a whole corpus, its aggregation would need memory in proportion to the records, even though it spills.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlm_tpu import storage
from mlm_tpu.console import ProgressBar
from mlm_tpu.store.arrays import Hashes, Ints
from mlm_tpu.store.indexing.partitions import PartitionedRows
from mlm_tpu.store.parts import ShardSummary

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_HELD_OUT = 10_000  # from each source

_RECORDS_PER_RANGE = 1 << 19
_MEMORY_LIMIT = "128MB"


class RecordSet:
    """A set of record numbers on disk. They are added in any order, and then read once, in file order."""

    def __init__(self, folder: Path) -> None:
        self._rows = PartitionedRows(folder, {"record": np.int64})
        self._ranges_read = 0
        self._unread = np.empty(0, bool)

    def add(self, records: Ints) -> None:
        self._rows.append(records // _RECORDS_PER_RANGE, {"record": records})

    def take(self, count: int) -> NDArray[np.bool_]:
        """[count]: whether each of the store's next `count` records is in the set."""
        while len(self._unread) < count:
            is_member = np.zeros(_RECORDS_PER_RANGE, bool)
            is_member[self._rows.read(self._ranges_read)["record"] % _RECORDS_PER_RANGE] = True
            self._unread = np.concatenate([self._unread, is_member])
            self._ranges_read += 1
        taken = self._unread[:count]
        self._unread = self._unread[count:]
        return taken


@dataclass
class Splits:
    """Records are numbered in file order, through all the sources."""

    excluded: RecordSet  # from training
    evaluated: RecordSet  # These are excluded too.
    # Records in neither split: copies of held-out records, and what held-out groups have beyond MAX_HELD_OUT.
    withheld: int = 0
    # Training records that repeat an earlier one, whether or not deduplication removed them.
    duplicates: int = 0


@contextmanager
def split_records(
    sources: Sequence[Iterable[ShardSummary]],
    records: int,
    scratch: Path,
    bar: ProgressBar,
    *,
    share: float,
    deduplicate: bool,
) -> Iterator[Splits]:
    """Hold out `share` of each source's groups, and exclude every copy of their records from training.

    The sources have `records` in all, by which `bar` advances. The folder `scratch` is this function's alone.
    """
    storage.remove(scratch)  # A killed process leaves it behind.
    try:
        ranges = _HashRanges(scratch, records)
        for source, summaries in enumerate(sources):
            for summary in summaries:
                ranges.add(source, summary)

        splits = Splits(excluded=RecordSet(scratch / "excluded"), evaluated=RecordSet(scratch / "evaluated"))
        with _connect(scratch / "spill") as database:
            _choose_held_groups(database, ranges, len(sources), share)
            database.execute("CREATE TABLE evaluated (source USMALLINT, hash UBIGINT, record BIGINT)")
            for number in range(ranges.count):
                ranges.select(database, number)
                _choose_evaluated(database)
                _exclude_copies(database, splits, deduplicate)
                bar.done += records // ranges.count
            for evaluated in _stream(database, "SELECT record FROM evaluated"):
                splits.evaluated.add(evaluated)
                splits.withheld -= len(evaluated)
        yield splits
    finally:
        storage.remove(scratch)


class _HashRanges:
    """The hashes of a store on disk, in ascending ranges of equal width."""

    def __init__(self, folder: Path, records: int) -> None:
        self.count = max(math.ceil(records / _RECORDS_PER_RANGE), 1)
        self._records_added = 0
        columns = {"source": np.uint16, "hash": np.uint64, "record": np.int64}
        # A record without a group is its text's, which spares storing it.
        self._ungrouped = PartitionedRows(folder / "ungrouped", columns)
        self._grouped = PartitionedRows(folder / "grouped", columns | {"group_hash": np.uint64})
        self._groups = PartitionedRows(folder / "groups", {"source": np.uint16, "group_hash": np.uint64})

    def add(self, source: int, summary: ShardSummary) -> None:
        count = len(summary.hashes)
        columns: dict[str, NDArray[Any]] = {
            "source": np.full(count, source, np.uint16),
            "hash": summary.hashes,
            "record": self._records_added + np.arange(count),
        }
        self._records_added += count
        if not len(summary.groups):
            self._ungrouped.append(self._range_of(summary.hashes), columns)
            return
        self._grouped.append(self._range_of(summary.hashes), columns | {"group_hash": summary.groups})
        groups = np.unique(summary.groups)
        self._groups.append(self._range_of(groups), {"source": columns["source"][: len(groups)], "group_hash": groups})

    def select(self, database: "DuckDBPyConnection", number: int) -> None:
        """Define the views `records`, whose text's hash is in this range, and `groups`, whose own hash is."""
        database.register("ungrouped", self._ungrouped.read(number))
        database.register("grouped", self._grouped.read(number))
        database.register("named_groups", self._groups.read(number))
        database.execute("""
            CREATE OR REPLACE TEMP VIEW records AS
                SELECT source, hash, record, hash AS group_hash FROM ungrouped
                UNION ALL SELECT source, hash, record, group_hash FROM grouped;
            CREATE OR REPLACE TEMP VIEW groups AS
                SELECT source, hash AS group_hash FROM ungrouped
                UNION ALL SELECT source, group_hash FROM named_groups;
        """)

    def _range_of(self, hashes: Hashes) -> Ints:
        return (hashes >> 32).astype(np.int64) * self.count >> 32


@contextmanager
def _connect(spill_folder: Path) -> Iterator["DuckDBPyConnection"]:
    import duckdb

    config: dict[str, Any] = {
        "memory_limit": _MEMORY_LIMIT,
        "threads": 1,  # Each thread needs memory of its own.
        "temp_directory": str(spill_folder),
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    try:
        with duckdb.connect(config=config) as database:
            yield database
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # DuckDB's form of a Ctrl-C
            raise KeyboardInterrupt from None
        raise


def _choose_held_groups(database: "DuckDBPyConnection", ranges: _HashRanges, sources: int, share: float) -> None:
    """Make the table `held_groups`: each source's groups with the smallest hashes."""
    database.execute("CREATE TABLE held_groups (source USMALLINT, group_hash UBIGINT)")
    if share == 0:
        return
    group_counts = [0] * sources
    for number in range(ranges.count):
        # Once a source has enough groups to reach the limit, their number no longer matters.
        uncounted = [source for source in range(sources) if holdout_size(group_counts[source], share) < MAX_HELD_OUT]
        if not uncounted:
            break
        ranges.select(database, number)
        for source in uncounted:
            distinct_groups = f"SELECT DISTINCT source, group_hash FROM groups WHERE source = {source}"
            room = MAX_HELD_OUT - group_counts[source]
            if room > 0:
                database.execute(f"INSERT INTO held_groups {distinct_groups} ORDER BY group_hash LIMIT {room}")
            [(count,)] = database.execute(f"SELECT count(*) FROM ({distinct_groups})").fetchall()
            group_counts[source] += count

    sizes = [holdout_size(count, share) for count in group_counts]
    database.execute(f"""
        CREATE OR REPLACE TABLE held_groups AS FROM held_groups
        QUALIFY row_number() OVER (PARTITION BY source ORDER BY group_hash) <= {sizes}[source + 1]
    """)


def holdout_size(groups: int, share: float) -> int:
    """The number of a source's groups to hold out. At least one always stays in training."""
    wanted = max(round(share * groups), 1)
    return min(wanted, MAX_HELD_OUT, groups - 1)


def _choose_evaluated(database: "DuckDBPyConnection") -> None:
    """Update the table `evaluated`: in each source's held groups, the first copy of the texts with the least hashes."""
    database.execute(f"""
        INSERT INTO evaluated
            SELECT source, hash, min(record) FROM records SEMI JOIN held_groups USING (source, group_hash)
            GROUP BY source, hash;
        CREATE OR REPLACE TABLE evaluated AS FROM evaluated
            QUALIFY row_number() OVER (PARTITION BY source ORDER BY hash) <= {MAX_HELD_OUT};
    """)


def _exclude_copies(database: "DuckDBPyConnection", splits: Splits, deduplicate: bool) -> None:
    """Count and exclude the copies in this range. A text is held out if any copy is in any source's held group."""
    database.execute("""
        CREATE OR REPLACE TABLE texts AS
        SELECT
            hash,
            count(*) AS copies,
            min(record) AS first_copy,
            bool_or(group_hash IN (SELECT group_hash FROM held_groups)) AS is_held_out
        FROM records GROUP BY hash HAVING copies > 1 OR is_held_out
    """)
    [(held_out, duplicates)] = database.execute("""
        SELECT sum(copies) FILTER (is_held_out), sum(copies - 1) FILTER (NOT is_held_out) FROM texts
    """).fetchall()
    splits.withheld += held_out or 0
    splits.duplicates += duplicates or 0

    is_excluded = "is_held_out OR record > first_copy" if deduplicate else "is_held_out"
    for records in _stream(database, f"SELECT record FROM records JOIN texts USING (hash) WHERE {is_excluded}"):
        splits.excluded.add(records)


def _stream(database: "DuckDBPyConnection", query: str) -> Iterator[Ints]:
    """The one column of a query's result, some rows at a time."""
    for batch in pa.RecordBatchReader.from_stream(database.sql(query)):
        yield np.asarray(np.from_dlpack(batch.column(0)), np.int64)  # `to_numpy` would import pandas.
