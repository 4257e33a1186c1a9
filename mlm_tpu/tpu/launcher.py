"""A run's life on a slice. All state is in the cloud and on the workers, so this may end and begin again at will."""

import codecs
import shlex
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from mlm_tpu import console
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import Interrupted, UserError
from mlm_tpu.tpu.bundle import Bundle
from mlm_tpu.tpu.gcloud import GcloudError, Resource, run
from mlm_tpu.tpu.reachability import require_reachable

POLL_SECONDS = 15.0
# In a row, of gcloud itself: a new slice's SSH is slow to come up, and so is a woken laptop's network.
_MOST_FAILURES = 20
_PREEMPTED, _DELETED = ("SUSPENDING", "SUSPENDED"), (None, "DELETING")
# How a worker ends when the fault is not the run's: saved on SIGTERM, aborted by a lost peer, killed, or rebooted.
_WORTH_A_RETRY = ("preempted", "75", "134", "137", "143", "lost")
T = TypeVar("T")


class Report(NamedTuple):
    """The first worker's. Any failure ends all of them, so it speaks for the slice."""

    state: str  # new, running, stopped, lost, or an exit status
    digest: str
    log: bytes


class Launcher:
    def __init__(self, config: Config) -> None:
        require_reachable(config)
        self._config, self._settings = config, config.launch
        self._resource = Resource(config.launch, config.output_dir)

    def commands(self, action: str) -> list[str]:
        resource, delete = self._resource, [] if self._settings.keep else [self._resource.delete()]
        steps = {"status": [resource.ask("0", "poll", "0")], "stop": [resource.ask("all", "stop"), *delete]}
        steps["logs"] = steps["status"]
        if action == "train":
            Bundle(self._config)
            sending = resource.upload(Path("job.tar.gz")), resource.start()
            steps["train"] = [resource.create(), *sending, *steps["logs"], *delete]
        return [shlex.join(command) for command in (resource.describe(), *steps[action])]

    def train(self) -> None:
        bundle, retries = Bundle(self._config), self._settings.retries
        try:
            for retry in range(retries + 1):
                if (outcome := self._attempt(bundle)) not in _WORTH_A_RETRY:
                    break
                if retry < retries:
                    console.say(f"The slice was preempted, or lost a host. Retry {retry + 1} of {retries}.")
                    self._clear()
        except (KeyboardInterrupt, GcloudError):
            console.warn(f"If {self._resource.name} exists, it goes on and is billed. Attach again, or pass --stop.")
            raise
        self._end(outcome)

    def status(self) -> str:
        state = self._state()
        report = self._report(0) if state == "ACTIVE" else Report("", "", b"")
        training = f"ended with status {report.state}" if report.state.isdecimal() else report.state
        lines = [f"{self._resource.name}: {state or 'does not exist'}" + f", training: {training}" * bool(training)]
        return "\n".join(lines + report.log.decode(errors="replace").splitlines()[-1:])

    def logs(self) -> str:
        if (state := self._state()) != "ACTIVE":
            raise UserError(
                f"{self._resource.name} is {state or 'not there'}.\nSee {self._config.output_dir} for metrics."
            )
        return self._report(0).log.decode(errors="replace")

    def stop(self) -> None:
        if (state := self._state()) is None:
            return console.say(f"{self._resource.name} does not exist.")
        if state == "ACTIVE":
            try:
                with console.progress_bar("Saving a checkpoint"):
                    answer = run(self._resource.ask("all", "stop"))
            except GcloudError:
                answer = b"not ended"
            if b"not ended" in answer:
                console.warn("Training did not end when asked, so the run keeps only its earlier checkpoints.")
        self._release()

    def _attempt(self, bundle: Bundle) -> str:
        if (state := self._state()) in _PREEMPTED:  # While nobody was attached.
            self._delete()
        if state in (None, *_PREEMPTED):
            with console.progress_bar(f"Asking for {self._resource.slice} as {self._resource.name}"):
                run(self._resource.create())
        with console.progress_bar("Waiting for the slice"):
            while (state := self._patiently(self._state)) not in ("ACTIVE", "FAILED", *_PREEMPTED, *_DELETED):
                time.sleep(POLL_SECONDS)
        if state == "FAILED":
            details = (self._resource.state() or ("", ""))[1]
            self._delete()
            raise UserError(f"The slice could not be made: {details}\nCheck the quota and the launch keys.")
        return self._follow(bundle)

    def _follow(self, bundle: Bundle) -> str:
        offset, is_first, decode = 0, True, codecs.getincrementaldecoder("utf-8")("replace").decode
        is_starting = False  # A start that reached only some workers is made again.

        def look() -> Report:
            nonlocal is_starting
            if (state := self._state()) != "ACTIVE":
                return Report("deleted" if state in _DELETED else "preempted", "", b"")
            report = self._report(offset)
            is_another = report.digest != bundle.digest
            is_idle = report.state in ("new", "stopped") or (is_another and report.state != "running")
            if is_first and (is_starting := is_starting or is_idle):
                self._start(bundle)
                return self._report(0)
            if is_first and is_another:
                console.warn("It is running an earlier config or code. To change that, pass --stop and launch again.")
            return report

        while True:
            report, is_first = self._patiently(look), False
            offset += len(report.log)
            if text := decode(report.log):
                console.say(text.removesuffix("\n"))
            if report.state != "running":
                return report.state
            time.sleep(POLL_SECONDS)

    def _start(self, bundle: Bundle) -> None:
        with tempfile.TemporaryDirectory() as folder, console.progress_bar("Starting the workers"):
            bundle.write(archive := Path(folder) / "job.tar.gz")
            run(self._resource.upload(archive))
            run(self._resource.start())

    def _clear(self) -> None:
        """Before a retry. A slice that is still there is used again."""
        time.sleep(POLL_SECONDS)  # A preemption shows a little after its SIGTERM.
        with suppress(GcloudError):
            if self._state() == "ACTIVE":
                run(self._resource.ask("all", "stop"))

    def _end(self, outcome: str) -> None:
        if outcome in ("deleted", "stopped", "new"):
            raise Interrupted("The run was stopped from elsewhere.")
        with suppress(GcloudError):
            if outcome not in ("0", "preempted"):
                console.say(
                    f"The workers' last words:\n{run(self._resource.ask('all', 'tail')).decode(errors='replace')}"
                )
            if self._settings.keep and outcome != "preempted":
                run(self._resource.ask("all", "forget"))  # The next launch starts anew, and does not report this again.
        self._release()
        if outcome in _WORTH_A_RETRY:
            raise Interrupted(f"The run was interrupted more than launch.retries ({self._settings.retries}) times.")
        if outcome != "0":
            raise UserError(
                f"Training ended with status {outcome}, and is not retried.\nMend what the log above names."
            )

    def _release(self) -> None:
        if self._settings.keep:
            console.warn(f"{self._resource.name} is kept, and billed. --stop without launch.keep deletes it.")
        else:
            self._delete()

    def _delete(self) -> None:
        with console.progress_bar(f"Deleting {self._resource.name}"):
            self._patiently(lambda: self._state() and run(self._resource.delete()))

    def _state(self) -> str | None:
        found = self._resource.state()
        return found[0] if found else None

    def _report(self, offset: int) -> Report:
        first, _, log = run(self._resource.ask("0", "poll", str(offset))).partition(b"\n")
        state, _, digest = first.decode().partition(" ")
        return Report(state, digest, log)

    def _patiently(self, action: Callable[[], T]) -> T:
        for _ in range(_MOST_FAILURES - 1):
            with suppress(GcloudError):
                return action()
            time.sleep(POLL_SECONDS)
        return action()
