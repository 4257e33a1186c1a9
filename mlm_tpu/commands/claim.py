"""Taking an output_dir for a run, alone or as one host of many."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlm_tpu import storage
from mlm_tpu.commands.job import Job
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.runs.folder import ANOTHER_FOLDER, Run


def claim(config: Config, *, hosts: int = 1) -> Job:
    """The job for a command that writes to `output_dir`, unless that holds another run."""
    run = Run(config.output_dir)
    run.require_ours()
    job = Job(config, run.manifest(), hosts=hosts)
    if differences := job.differences():
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise UserError(f"output_dir {run.folder} holds another run:{listed}\n{ANOTHER_FOLDER}")
    return job


def begin_again(job: Job) -> None:
    config = job.config
    for key, source in (("model.init_from", config.model.init_from), ("tokenizer.source", config.tokenizer.source)):
        if source and job.run.owns(source):
            raise UserError(f"{key} lies in the run that --restart would move.\nChoose another output_dir.")
    _ = job.manifest  # A config that cannot train leaves the earlier run where it is.
    job.run.set_aside()


@contextmanager
def locked(folder: storage.Location) -> Iterator[None]:
    """The system holds the lock for the process, so a dead run's never blocks. A bucket has no such lock."""
    if not isinstance(folder, Path):
        yield
        return
    if folder.is_file():
        raise UserError(f"output_dir {folder} is a file.\nChoose a folder.")
    is_new, lock = not folder.exists(), folder / ".lock"
    storage.make_folder(folder)
    with lock.open("a") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"A live run is using {folder}.\nStop it first, or choose another output_dir.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # Some mounts have no locks.
                raise
        try:
            yield
        finally:
            if is_new and list(folder.iterdir()) == [lock]:
                storage.remove(folder)
