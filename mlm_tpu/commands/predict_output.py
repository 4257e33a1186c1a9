"""Writing results chunk by chunk: as JSON lines, or to a .npy or .npz file that appears whole or not at all.

They gather in temporary files without a name, so that a command that is killed leaves nothing behind.
"""

import json
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mlm_tpu import storage
from mlm_tpu.errors import UserError


class Results(NamedTuple):
    """Those of a chunk of rows, in both forms."""

    lines: Iterable[dict[str, Any]]
    arrays: dict[str, np.ndarray]  # Chunks are joined along the first axis. A .npy file holds the last array alone.


Write = Callable[[Results], None]


def require_new_file(output: Path | None) -> None:
    if output and output.parts[:1] == ("gs:",):
        raise UserError("The output cannot be in a bucket.\nWrite to a local file, and copy that.")
    if output and output.exists():
        raise UserError(f"{output} exists.\nWrite to a new file.")


def holds_arrays(output: Path | None) -> bool:
    return output is not None and output.suffix in (".npy", ".npz")


def open_output(output: Path | None, names: Mapping[str, Sequence[str]]) -> AbstractContextManager[Write]:
    """Open it before a progress bar. Without a file, the lines are printed. A .npz file also gets `names`."""
    if output is None:
        return _printed_lines()
    storage.make_folder(output.parent)
    return _array_file(output, names) if holds_arrays(output) else _lines_file(output)


@contextmanager
def _printed_lines() -> Iterator[Write]:
    # A live progress bar takes over sys.stdout, to print above itself. That is right only for a terminal.
    stream = None if sys.stdout.isatty() else sys.stdout

    def write(results: Results) -> None:
        for line in results.lines:
            print(json.dumps(line), file=stream)
        (stream or sys.stdout).flush()

    yield write


@contextmanager
def _lines_file(output: Path) -> Iterator[Write]:
    with tempfile.TemporaryFile(dir=output.parent) as spool:
        yield lambda results: spool.writelines(f"{json.dumps(line)}\n".encode() for line in results.lines)
        spool.seek(0)
        with storage.drafted(output) as draft, draft.open("wb") as file:
            shutil.copyfileobj(spool, file)


@contextmanager
def _array_file(output: Path, names: Mapping[str, Sequence[str]]) -> Iterator[Write]:
    with ExitStack() as stack:
        spools: dict[str, _ArraySpool] = {}

        def write(results: Results) -> None:
            for name, array in results.arrays.items():
                if name not in spools:
                    spools[name] = _ArraySpool(stack.enter_context(tempfile.TemporaryFile(dir=output.parent)), array)
                spools[name].append(array)

        write(Results([], {key: np.array(values) for key, values in names.items()}))
        yield write
        with storage.drafted(output) as draft, draft.open("wb") as file:
            if output.suffix == ".npy":
                list(spools.values())[-1].save(file)
            else:
                _save_npz(file, spools)


class _ArraySpool:
    """An array that grows on disk. Its dtype is known only at the end, since later strings may be longer."""

    def __init__(self, file: IO[bytes], like: np.ndarray) -> None:
        self._file = file
        self._dtype = like.dtype
        self._row_shape = like.shape[1:]
        self._rows = 0
        self._chunks = 0

    def append(self, array: np.ndarray) -> None:
        np.save(self._file, array, allow_pickle=False)
        self._dtype = np.promote_types(self._dtype, array.dtype)
        self._rows += len(array)
        self._chunks += 1

    def save(self, target: IO[bytes]) -> None:
        """As `np.save` would write the whole."""
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._rows, *self._row_shape)}
        np.lib.format.write_array_header_1_0(target, header)
        self._file.seek(0)
        for _ in range(self._chunks):
            target.write(np.load(self._file).astype(self._dtype, copy=False).tobytes())


def _save_npz(file: IO[bytes], spools: dict[str, _ArraySpool]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, spool in spools.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                spool.save(member)
