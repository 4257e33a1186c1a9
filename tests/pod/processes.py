"""Real processes on loopback, standing in for the hosts of a pod.

Importing JAX takes longer than a tiny run, so each is forked from a server that has imported it and done nothing else.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import jax

from mlm_tpu.cli.app import main
from mlm_tpu.tpu.local import free_address

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["mlm_tpu.cli.app", "mlm_tpu.commands.train", "mlm_tpu.tracking.report"])


class Pod:
    """A command on some hosts. `own[n]` holds more overrides for host n, and each calls the `patches` first."""

    def __init__(self, arguments, hosts=1, devices=1, own=None, patches=(), command="train"):
        self._folder = tempfile.TemporaryDirectory()
        self.processes, address = [], free_address()
        for host in range(hosts):
            cluster = [f"cluster.coordinator={address}", f"cluster.processes={hosts}", f"cluster.process_id={host}"]
            words = [command, *arguments, *(cluster if hosts > 1 else ()), *(own or {}).get(host, ())]
            private = {"XDG_CACHE_HOME": f"{self._folder.name}/cache{host}", "JAX_COORDINATOR_BIND_ADDRESS": address}
            self._log(host).touch()
            settings = words, devices, os.environ | private, self._log(host), patches
            self.processes.append(_FORKS.Process(target=_host, args=settings))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def cache(self, host):
        return Path(self._folder.name) / f"cache{host}" / "mlm_tpu"

    def output(self, host=0):
        return self._log(host).read_text()

    def signal(self, number, host=0):
        os.kill(self.processes[host].pid, number)

    def wait_until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.output()
            assert any(process.is_alive() for process in self.processes) or condition(), self.output()
            time.sleep(0.02)

    def wait_for(self, text, host=0):
        self.wait_until(lambda: text in self.output(host))

    def status(self, host, seconds=600):
        self.processes[host].join(seconds)
        assert not self.processes[host].is_alive(), self.output(host)
        return self.processes[host].exitcode

    def end(self, *statuses):
        """Each host's output, once all have ended with these statuses (default: 0)."""
        found = [self.status(host) for host in range(len(self.processes))]
        outputs = [self.output(host) for host in range(len(found))]
        assert found == list(statuses or [0] * len(found)), "\n".join([str(found), *outputs])
        return outputs

    def _log(self, host):
        return Path(self._folder.name) / f"{host}.log"


def run(arguments, *statuses, **options):
    with Pod(arguments, **options) as pod:
        return pod.end(*statuses)


def call(function, *arguments, devices):
    """Its result, from a process that has so many devices."""
    with _FORKS.Pool(1, _use_devices, [devices]) as pool:
        return pool.apply_async(function, arguments).get(600)


def _use_devices(count):
    gc.freeze()
    jax.config.update("jax_num_cpu_devices", count)


def _host(words, devices, variables, log, patches):
    with log.open("a") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
    os.environ.update(variables)
    _use_devices(devices)
    for patch in patches:
        patch()
    sys.argv[1:] = words
    try:
        main()
    finally:
        jax.distributed.shutdown()  # JAX leaves this to `atexit`, which a forked process skips.
