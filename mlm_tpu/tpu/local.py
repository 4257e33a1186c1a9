"""`launch --local`: several training processes on this machine's CPU, as a rehearsal for a multi-host run."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO

_INTERRUPTED_STATUS = 75
_MAX_LOG_CHARACTERS = 3000


def free_address() -> str:
    """A loopback address with a port that is free, for the coordinator."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    return f"127.0.0.1:{port}"


def commands(arguments: Sequence[str], processes: int, address: str) -> list[list[str]]:
    """The `train` command of each process."""
    shared = [sys.executable, "-m", "mlm_tpu", "train", *arguments]
    shared += [f"cluster.coordinator={address}", f"cluster.processes={processes}"]
    return [[*shared, f"cluster.process_id={process_id}"] for process_id in range(processes)]


def train(arguments: Sequence[str], processes: int) -> int:
    """Run the processes, and return the exit status.

    The first process's log is shown live. Another's is shown at the end, and only if it failed in its own way.
    """
    address = free_address()
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    with ExitStack() as stack:
        logs = {process_id: stack.enter_context(tempfile.TemporaryFile("w+")) for process_id in range(1, processes)}
        children = []
        for process_id, command in enumerate(commands(arguments, processes, address)):
            log = logs.get(process_id)
            child = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
            children.append(child)

        with _forward_signals(children[0]):
            statuses = [child.wait() for child in children]
            _print_failures(logs, statuses)
    return _exit_status(statuses)


@contextmanager
def _forward_signals(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """Pass Ctrl-C on to `child` as SIGINT, and a termination or a hang-up as SIGTERM."""

    def forward(number: int, frame: object) -> None:
        child.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            previous_handler = signal.signal(number, forward)
            stack.callback(signal.signal, number, previous_handler)
        yield


def _print_failures(logs: Mapping[int, IO[str]], statuses: Sequence[int]) -> None:
    """Print the end of the log of each process that failed differently from the first."""
    expected_statuses = (0, _INTERRUPTED_STATUS, statuses[0])
    for process_id, log in logs.items():
        status = statuses[process_id]
        if status in expected_statuses:
            continue
        log.seek(0)
        log_tail = log.read()[-_MAX_LOG_CHARACTERS:]
        print(f"Process {process_id} ended with status {status}:\n{log_tail}", file=sys.stderr)


def _exit_status(statuses: Sequence[int]) -> int:
    """The first non-zero status, as a shell would report it."""
    for status in statuses:
        if status < 0:
            signal_number = -status
            return 128 + signal_number
        if status > 0:
            return status
    return 0
