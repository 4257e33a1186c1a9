"""The lock that keeps a second process out of a live run's folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from mlm_tpu import storage
from mlm_tpu.errors import UserError

_MOUNT_HAS_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def lock_run(folder: storage.Location) -> Iterator[None]:
    """The system holds the lock for the process, so a dead run's never blocks. A bucket has no such lock."""
    if not isinstance(folder, Path):
        yield
        return
    if folder.is_file():
        raise UserError(f"output_dir {folder} is a file.\nChoose a folder.")
    is_new = not folder.exists()
    storage.make_folder(folder)
    lock_file = folder / ".lock"
    lock = filelock.FileLock(lock_file, blocking=False, fallback_to_soft=False)  # A soft lock outlives a killed run.
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"A live run is using {folder}.\nStop it first, or choose another output_dir.") from None
    except OSError as error:
        if error.errno not in _MOUNT_HAS_NO_LOCKS:
            raise
    try:
        yield
    finally:
        if is_new and set(folder.iterdir()) <= {lock_file}:
            storage.remove(folder)
        lock.release()
