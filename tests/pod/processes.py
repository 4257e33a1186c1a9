"""Real processes on loopback, standing in for the hosts of a pod."""

import subprocess
import tempfile
import time
from pathlib import Path

from mlm_tpu.tpu.local import free_address
from tests.support import COMMAND, environment


class Pod:
    """`train` on some hosts. `own[n]` holds more overrides for host n, and `program` stands in for the command."""

    def __init__(self, arguments, hosts=1, devices=1, own=None, program=COMMAND):
        self._folder = tempfile.TemporaryDirectory()
        self.processes, address = [], free_address()
        for host in range(hosts):
            cluster = [f"cluster.coordinator={address}", f"cluster.processes={hosts}", f"cluster.process_id={host}"]
            command = [*program, "train", *arguments, *(cluster if hosts > 1 else ()), *(own or {}).get(host, ())]
            private = {"XDG_CACHE_HOME": f"{self._folder.name}/cache{host}", "JAX_COORDINATOR_BIND_ADDRESS": address}
            with self._log(host).open("w") as log:
                self.processes.append(
                    subprocess.Popen(command, env=environment(devices) | private, stdout=log, stderr=log)
                )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
        self._folder.cleanup()

    def output(self, host=0):
        return self._log(host).read_text()

    def wait_until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.output()
            assert any(process.poll() is None for process in self.processes) or condition(), self.output()
            time.sleep(0.002)

    def wait_for(self, text, host=0):
        self.wait_until(lambda: text in self.output(host))

    def end(self, *statuses, seconds=600):
        """Each host's output, once all have ended with these statuses (default: 0)."""
        found = [process.wait(seconds) for process in self.processes]
        outputs = [self.output(host) for host in range(len(found))]
        assert found == list(statuses or [0] * len(found)), "\n".join([str(found), *outputs])
        return outputs

    def _log(self, host):
        return Path(self._folder.name) / f"{host}.log"


def train(arguments, *statuses, **options):
    with Pod(arguments, **options) as pod:
        return pod.end(*statuses)
