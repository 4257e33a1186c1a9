"""A run's lifecycle on a TPU slice: create the slice, train, retry after a preemption, and delete the slice.

All state is in the cloud and on the workers, so the launcher can exit and attach again at any time.
"""

import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from mlm_tpu import console
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import Interrupted, UserError
from mlm_tpu.redaction import redact
from mlm_tpu.tpu.bundle import Bundle
from mlm_tpu.tpu.gcloud import GcloudError, Resource, run
from mlm_tpu.tpu.reachability import require_reachable
from mlm_tpu.tpu.workers import JobReport, Workers

POLL_SECONDS = 15.0
# A new slice's SSH is slow to come up, and so is the network of a laptop that wakes.
_MAX_GCLOUD_ATTEMPTS = 20

# States of the queued resource. None stands for one that does not exist.
_PREEMPTED_STATES = ("SUSPENDING", "SUSPENDED")
_DELETED_STATES = (None, "DELETING")
_SETTLED_STATES = ("ACTIVE", "FAILED", *_PREEMPTED_STATES, *_DELETED_STATES)

# The outcome of an attempt is the job's last state, or "preempted" or "deleted" if the slice went away.
_SUCCESS = "0"
_STOPPED_OUTCOMES = ("deleted", "stopped", "new")
_RETRYABLE_OUTCOMES = (
    "preempted",
    "75",  # saved a checkpoint on SIGTERM
    "134",  # SIGABRT, after losing a peer
    "137",  # SIGKILL
    "143",  # SIGTERM
    "lost",  # the host rebooted
)

T = TypeVar("T")


class Launcher:
    """The actions of `launch`: train, status, logs and stop."""

    def __init__(self, config: Config) -> None:
        require_reachable(config)
        self._config = config
        self._settings = config.launch
        self._resource = Resource(config.launch, config.output_dir)
        self._workers = Workers(self._resource)
        self.slice = self._resource.slice

    def train(self) -> None:
        """Start the run or attach to it, follow it to its end, and release the slice."""
        bundle = Bundle(self._config)
        try:
            outcome = self._train_with_retries(bundle)
        except (KeyboardInterrupt, GcloudError):
            console.warn(
                f"If {self._resource.name} exists, it keeps running and is billed. "
                "Run the same command to attach again, or add --stop to end it."
            )
            raise
        self._finish(outcome)

    def status(self) -> str:
        """The state of the slice and of training, and the log's last line."""
        state = self._resource.fetch_state()
        summary = f"{self._resource.name}: {state or 'does not exist'}"
        if state != "ACTIVE":
            return summary

        report = self._workers.poll()
        if report.state.isdecimal():
            summary += f", training: ended with status {report.state}"
        elif report.state:
            summary += f", training: {report.state}"
        log_lines = report.log.decode(errors="replace").splitlines()
        if log_lines:
            summary += f"\n{self._without_secrets(log_lines[-1])}"
        return summary

    def logs(self) -> str:
        """The first worker's log so far."""
        state = self._resource.fetch_state()
        if state != "ACTIVE":
            condition = f"is {state}" if state else "does not exist"
            raise UserError(
                f"{self._resource.name} {condition}, so there is no log to read.\n"
                f"See {self._config.output_dir} for the run's metrics."
            )
        return self._without_secrets(self._workers.poll().log.decode(errors="replace"))

    def stop(self) -> None:
        """Save a checkpoint, and release the slice."""
        state = self._resource.fetch_state()
        if state is None:
            console.say(f"{self._resource.name} does not exist.")
            return
        if state == "ACTIVE":
            with console.progress_bar("Saving a checkpoint"):
                has_stopped = self._workers.stop()
            if not has_stopped:
                console.warn("Training did not stop when asked, so the run keeps only its earlier checkpoints.")
        self._release_slice()

    def dry_run(self, action: str) -> list[str]:
        """The gcloud command lines of an action, none of which is run."""
        resource = self._resource
        commands = [resource.describe()]
        if action == "train":
            Bundle(self._config)  # A dry run should refuse a bad hook too.
            commands.append(resource.create())
            commands.append(resource.upload(Path("job.tar.gz")))
            commands.append(resource.start())
            commands.append(self._workers.poll_command())
        elif action == "stop":
            commands.append(self._workers.stop_command())
        else:
            commands.append(self._workers.poll_command())
        if action in ("train", "stop") and not self._settings.keep:
            commands.append(resource.delete())
        return [shlex.join(command) for command in commands]

    def _train_with_retries(self, bundle: Bundle) -> str:
        """Attempt the run until it ends by itself or the retries run out. Returns the last outcome."""
        max_retries = self._settings.retries
        outcome = self._attempt(bundle)
        for retry in range(1, max_retries + 1):
            if outcome not in _RETRYABLE_OUTCOMES:
                break
            console.say(f"The slice was preempted, or lost a host. Retry {retry} of {max_retries}.")
            self._stop_surviving_workers()
            outcome = self._attempt(bundle)
        return outcome

    def _attempt(self, bundle: Bundle) -> str:
        """Get a slice, and follow the job on it until it ends. Returns the outcome."""
        self._request_slice()
        self._wait_for_slice()
        first_report = self._start_or_attach(bundle)
        return self._follow_log(first_report)

    def _request_slice(self) -> None:
        """Create the queued resource, unless a usable one exists."""
        state = self._resource.fetch_state()
        is_preempted = state in _PREEMPTED_STATES
        if is_preempted:
            self._delete_slice()
        if is_preempted or state is None:
            with console.progress_bar(f"Requesting {self._resource.slice} as {self._resource.name}"):
                run(self._resource.create())

    def _wait_for_slice(self) -> None:
        """Poll until the request has left the queue. A request that failed is deleted and reported."""
        with console.progress_bar("Waiting for the slice"):
            state = _retry_gcloud(self._resource.fetch_state)
            while state not in _SETTLED_STATES:
                time.sleep(POLL_SECONDS)
                state = _retry_gcloud(self._resource.fetch_state)
        if state == "FAILED":
            details = self._resource.fetch_state_details() or ""
            self._delete_slice()
            raise UserError(
                f"The slice could not be created: {details}\nCheck your TPU quota and the config's launch section."
            )

    def _start_or_attach(self, bundle: Bundle) -> JobReport:
        """Start the job if the workers are idle. Returns its first report."""
        # This outlives a retry: after a start that reached only some workers, the first one no longer looks idle.
        must_start = False

        def try_once() -> JobReport:
            nonlocal must_start
            ending = self._check_slice()
            if ending is not None:
                return ending
            report = self._workers.poll()
            if _is_idle(report, bundle):
                must_start = True
            if must_start:
                with console.progress_bar("Starting the workers"):
                    self._workers.start(bundle)
                return self._workers.poll()
            if report.digest != bundle.digest:
                console.warn(
                    "The slice is running an earlier config or code. To change that, pass --stop and launch again."
                )
            return report

        return _retry_gcloud(try_once)

    def _follow_log(self, report: JobReport) -> str:
        """Print the log from this report on, until the job is no longer running. Returns the outcome."""
        log_offset = 0
        unfinished_line = b""
        while True:
            log_offset += len(report.log)
            has_ended = report.state != "running"
            log = unfinished_line + report.log
            # A poll may end in the middle of a character, or of a secret.
            lines, _, unfinished_line = log.rpartition(b"\n")
            if has_ended:
                lines = log.removesuffix(b"\n")
            if lines:
                console.say(self._without_secrets(lines.decode(errors="replace")))
            if has_ended:
                return report.state
            time.sleep(POLL_SECONDS)
            report = _retry_gcloud(partial(self._poll_job, log_offset))

    def _poll_job(self, log_offset: int) -> JobReport:
        ending = self._check_slice()
        if ending is not None:
            return ending
        return self._workers.poll(log_offset)

    def _check_slice(self) -> JobReport | None:
        """None while the slice is active. Otherwise the job's last report, which no worker is left to give."""
        state = self._resource.fetch_state()
        if state == "ACTIVE":
            return None
        if state in _DELETED_STATES:
            return JobReport("deleted")
        return JobReport("preempted")

    def _stop_surviving_workers(self) -> None:
        """Stop what is left of the job, so that a retry can reuse a slice that is still active."""
        time.sleep(POLL_SECONDS)  # A preemption shows in the resource's state a little after its SIGTERM.
        with suppress(GcloudError):
            if self._resource.fetch_state() == "ACTIVE":
                self._workers.stop()

    def _finish(self, outcome: str) -> None:
        """Release the slice, and raise unless training succeeded."""
        if outcome in _STOPPED_OUTCOMES:
            raise Interrupted("The run was stopped from elsewhere.")
        if outcome != "preempted":
            self._wrap_up_workers(outcome)
        self._release_slice()
        if outcome in _RETRYABLE_OUTCOMES:
            raise Interrupted(f"The run was interrupted more than launch.retries ({self._settings.retries}) times.")
        if outcome != _SUCCESS:
            raise UserError(
                f"Training ended with status {outcome}, and is not retried.\nFix the error in the log above."
            )

    def _wrap_up_workers(self, outcome: str) -> None:
        """Show every worker's log after a failure, and ready a kept slice for the next launch."""
        with suppress(GcloudError):  # The slice must be released even if a worker is unreachable.
            if outcome != _SUCCESS:
                console.say(f"The end of each worker's log:\n{self._without_secrets(self._workers.tail_logs())}")
            if self._settings.keep:
                self._workers.forget_job()

    def _without_secrets(self, log: str) -> str:
        """A worker's log may quote a variable, in a library's error for example."""
        return redact(log, self._settings.env.values())

    def _release_slice(self) -> None:
        """Delete the slice, unless launch.keep is set."""
        if self._settings.keep:
            console.warn(
                f"{self._resource.name} is kept and billed. To delete it, pass --stop without --keep or launch.keep."
            )
        else:
            self._delete_slice()

    def _delete_slice(self) -> None:
        def delete_if_present() -> None:
            if self._resource.fetch_state():
                run(self._resource.delete())

        with console.progress_bar(f"Deleting {self._resource.name}"):
            _retry_gcloud(delete_if_present)


def _is_idle(report: JobReport, bundle: Bundle) -> bool:
    """Whether the workers have neither a running job nor a result of this bundle to report."""
    if report.state in ("new", "stopped"):
        return True
    is_other_job = report.digest != bundle.digest
    return is_other_job and report.state != "running"


def _retry_gcloud(action: Callable[[], T]) -> T:
    """Call `action` until gcloud does not fail in it. The last attempt's error is raised."""
    for _ in range(_MAX_GCLOUD_ATTEMPTS - 1):
        try:
            return action()
        except GcloudError:
            time.sleep(POLL_SECONDS)
    return action()
