"""The launcher's side of worker.sh: the commands that it takes, and the replies that it gives."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from mlm_tpu.tpu.bundle import Bundle
from mlm_tpu.tpu.gcloud import Command, GcloudError, Resource, run


class JobReport(NamedTuple):
    """A reply to a poll of the first worker. A failure on any worker ends them all, so it speaks for the slice."""

    state: str  # new, running, stopped, lost, or an exit status
    digest: str = ""  # of the bundle that the worker has
    log: bytes = b""


class Workers:
    """The hosts of an active slice."""

    def __init__(self, resource: Resource) -> None:
        self._resource = resource

    def poll_command(self, log_offset: int = 0) -> Command:
        return self._resource.ask("0", "poll", str(log_offset))

    def stop_command(self) -> Command:
        return self._resource.ask("all", "stop")

    def start(self, bundle: Bundle) -> None:
        """Upload the bundle, and start training on every worker that is not training already."""
        with tempfile.TemporaryDirectory() as folder:
            archive = Path(folder) / "job.tar.gz"
            bundle.write(archive)
            run(self._resource.upload(archive))
            run(self._resource.start())

    def poll(self, log_offset: int = 0) -> JobReport:
        """The job's state, and the first worker's log from byte `log_offset` on."""
        reply = run(self.poll_command(log_offset))
        header, _, log = reply.partition(b"\n")
        state, _, digest = header.decode().partition(" ")
        return JobReport(state, digest, log)

    def stop(self) -> bool:
        """Ask training to save a checkpoint and exit. Returns whether every worker confirmed that it did exit."""
        try:
            reply = run(self.stop_command())
        except GcloudError:
            return False
        return b"not ended" not in reply

    def tail_logs(self) -> str:
        """The last lines of every worker's log."""
        return run(self._resource.ask("all", "tail")).decode(errors="replace")

    def forget_job(self) -> None:
        """Make the workers report `new`, so that the next launch starts afresh and does not report this job again."""
        run(self._resource.ask("all", "forget"))
