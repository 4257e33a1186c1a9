"""A run's queued resource, and the gcloud commands that act on it."""

import hashlib
import json
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any

from mlm_tpu.config.schema import LaunchConfig
from mlm_tpu.errors import UserError
from mlm_tpu.tpu.chips import Slice

_LABEL = "mlm-tpu-run"
_ARCHIVE = "mlm-tpu-job.tar.gz"
Command = list[str]


class GcloudError(UserError):
    pass


class Resource:
    """It is named after the run's output_dir, so the same command finds it again, from any machine."""

    def __init__(self, settings: LaunchConfig, output_dir: str) -> None:
        for key in ("tpu", "zone"):
            if not getattr(settings, key):
                raise UserError(f"launch.{key} is not set.\nSet it, or pass --{key}.")
        self._settings, self.slice = settings, Slice.named(str(settings.tpu))
        if not self.slice.chip.runtime:
            raise UserError(
                f"{self.slice} is not offered as a queued resource.\nRun `mlm-tpu train` on each of its hosts."
            )
        self._owner = hashlib.sha256(output_dir.rstrip("/").encode()).hexdigest()[:10]
        words = re.findall(r"[a-z0-9]+", output_dir.rstrip("/").rpartition("/")[2].lower()[:30])
        self.name = "-".join(["mlm", *words, self._owner])

    def describe(self) -> Command:
        return self._command("queued-resources", "describe", self.name, "--format=json")

    def create(self) -> Command:
        settings = self._settings
        values = {
            "node-id": self.name,
            "accelerator-type": str(self.slice).replace("v5e", "v5litepod"),
            "runtime-version": settings.runtime_version or self.slice.chip.runtime,
            "labels": f"{_LABEL}={self._owner}",
            "service-account": settings.service_account,
            "network": settings.network,
            "subnetwork": settings.subnetwork,
        }
        flags = [f"--{flag}={value}" for flag, value in values.items() if value]
        return self._command(
            "queued-resources",
            "create",
            self.name,
            *flags,
            *["--spot"] * settings.spot,
            *["--reserved"] * settings.reserved,
        )

    def delete(self) -> Command:
        return self._command("queued-resources", "delete", self.name, "--force")

    def upload(self, archive: Path) -> Command:
        return self._command("tpu-vm", "scp", str(archive), f"{self.name}:{_ARCHIVE}", "--worker=all")

    def start(self) -> Command:
        return self._ssh(
            "all", f"tar -xzOf {_ARCHIVE} worker.sh > mlm-tpu-worker.sh && bash mlm-tpu-worker.sh start {_ARCHIVE}"
        )

    def ask(self, workers: str, *arguments: str) -> Command:
        """One of worker.sh's commands. A worker that has no script yet answers `new`."""
        return self._ssh(
            workers,
            f"if [ -e mlm-tpu-worker.sh ]; then bash mlm-tpu-worker.sh {shlex.join(arguments)}; else echo new; fi",
        )

    def state(self) -> tuple[str, Any] | None:
        """Such as ACTIVE, with the service's details; or None if there is no such resource."""
        try:
            about = json.loads(run(self.describe()))
        except GcloudError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise
        nodes = about.get("tpu", {}).get("nodeSpec", [{}])
        if nodes[0].get("node", {}).get("labels", {}).get(_LABEL) != self._owner:
            raise UserError(
                f"The queued resource {self.name} was not made by this command.\nChoose another output_dir."
            )
        return about["state"]["state"], about["state"]

    def _ssh(self, workers: str, script: str) -> Command:
        return self._command("tpu-vm", "ssh", self.name, f"--worker={workers}", f"--command={script}")

    def _command(self, *words: str) -> Command:
        project = [f"--project={self._settings.project}"] if self._settings.project else []
        return ["gcloud", "compute", "tpus", *words, f"--zone={self._settings.zone}", *project, "--quiet"]


def run(command: Command) -> bytes:
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=1800)
    except FileNotFoundError:
        raise UserError(
            "gcloud is not installed.\nInstall the Google Cloud CLI, and run `gcloud auth login`."
        ) from None
    except subprocess.TimeoutExpired:
        raise GcloudError(f"`{shlex.join(command[:5])}` did not answer.\nCheck the connection.") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-1500:]
        raise GcloudError(f"`{shlex.join(command[:5])}` failed:\n{said}\nMend that, and run the same command.")
    return done.stdout
