"""`launch --local`: processes on this machine's CPU, as a rehearsal for many hosts."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def commands(arguments: Sequence[str], processes: int, address: str) -> list[list[str]]:
    common = [sys.executable, "-m", "mlm_tpu", "train", *arguments, f"cluster.coordinator={address}"]
    return [[*common, f"cluster.processes={processes}", f"cluster.process_id={n}"] for n in range(processes)]


def train(arguments: Sequence[str], processes: int) -> int:
    """Shows the first process's log, and that of any other which ends differently. Returns the exit status."""
    address = free_address()
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    with ExitStack() as stack:
        logs = [None, *(stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(processes - 1))]
        started = [
            subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
            for command, log in zip(commands(arguments, processes, address), logs, strict=True)
        ]

        def pass_on(number: int, frame: object) -> None:
            started[0].send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

        for heard in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, heard, signal.signal(heard, pass_on))
        statuses = [process.wait() for process in started]
        for number, (log, status) in enumerate(zip(logs, statuses, strict=True)):
            if log and status not in (0, 75, statuses[0]):
                log.seek(0)
                print(f"Process {number} ended with status {status}:\n{log.read()[-3000:]}", file=sys.stderr)
    status = next((status for status in statuses if status), 0)
    return 128 - status if status < 0 else status
