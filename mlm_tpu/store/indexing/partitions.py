"""Rows on disk in partitions, so that any number of them can be processed a partition at a time."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from mlm_tpu.store.arrays import Ints, NamedArrays

_BUFFERED_ROWS = 1 << 20


class PartitionedRows:
    """A table with one temporary file for each column of each partition."""

    def __init__(self, folder: Path, dtypes: Mapping[str, DTypeLike]) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._dtypes = dtypes
        self._buffer: list[tuple[Ints, NamedArrays]] = []
        self._buffered_rows = 0

    def append(self, partitions: Ints, columns: NamedArrays) -> None:
        """Add rows, each to its partition. The arrays must not change afterwards."""
        self._buffer.append((partitions, columns))
        self._buffered_rows += len(partitions)
        if self._buffered_rows >= _BUFFERED_ROWS:
            self._flush()

    def read(self, partition: int) -> NamedArrays:
        """The columns of a partition. They are mapped, since the copies of one text can make it very large."""
        self._flush()
        columns = {}
        for name, dtype in self._dtypes.items():
            file = self._file(partition, name)
            columns[name] = np.asarray(np.memmap(file, dtype, mode="r")) if file.exists() else np.empty(0, dtype)
        return columns

    def _flush(self) -> None:
        if not self._buffered_rows:
            return
        partitions = np.concatenate([partitions for partitions, _ in self._buffer])
        sizes = np.bincount(partitions)
        ends = np.cumsum(sizes)
        # For types of up to 16 bits, NumPy's stable sort is a radix sort.
        order = np.argsort(partitions.astype(np.min_scalar_type(len(sizes))), kind="stable")
        for name, dtype in self._dtypes.items():
            values = np.concatenate([columns[name] for _, columns in self._buffer], dtype=dtype)[order]
            for partition in np.flatnonzero(sizes).tolist():
                with self._file(partition, name).open("ab") as file:
                    file.write(values[ends[partition] - sizes[partition] : ends[partition]].data)
        self._buffer = []
        self._buffered_rows = 0

    def _file(self, partition: int, column: str) -> Path:
        return self._folder / f"{partition}.{column}"
