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

Command = list[str]

_OWNER_LABEL = "mlm-tpu-run"
_REMOTE_ARCHIVE = "mlm-tpu-job.tar.gz"
_REMOTE_SCRIPT = "mlm-tpu-worker.sh"
_MAX_RUN_NAME_CHARACTERS = 30
_MAX_STDERR_CHARACTERS = 1500
_TIMEOUT_SECONDS = 1800


class GcloudError(UserError):
    """A gcloud command failed or timed out. A retry may succeed."""


class Resource:
    """A run's queued resource. Its name comes from output_dir, so the same command finds it from any machine.

    The methods that return a `Command` only build it, and `run` runs it.
    """

    def __init__(self, settings: LaunchConfig, output_dir: str) -> None:
        if not settings.tpu:
            raise UserError("launch.tpu is not set.\nSet it, or pass --tpu.")
        if not settings.zone:
            raise UserError("launch.zone is not set.\nSet it, or pass --zone.")
        self._settings = settings
        self.slice = Slice.named(settings.tpu)
        if not self.slice.chip.runtime_version:
            raise UserError(
                f"{self.slice} is not offered as a queued resource.\nRun `mlm-tpu train` on each of its hosts."
            )
        run_dir = output_dir.rstrip("/")
        self._run_id = hashlib.sha256(run_dir.encode()).hexdigest()[:10]
        self.name = _resource_name(run_dir, self._run_id)

    def describe(self) -> Command:
        return self._command("queued-resources", "describe", self.name, "--format=json")

    def create(self) -> Command:
        settings = self._settings
        options = {
            "node-id": self.name,
            "accelerator-type": str(self.slice).replace("v5e", "v5litepod"),
            "runtime-version": settings.runtime_version or self.slice.chip.runtime_version,
            "labels": f"{_OWNER_LABEL}={self._run_id}",
            "service-account": settings.service_account,
            "network": settings.network,
            "subnetwork": settings.subnetwork,
        }
        flags = [f"--{option}={value}" for option, value in options.items() if value]
        if settings.spot:
            flags.append("--spot")
        if settings.reserved:
            flags.append("--reserved")
        return self._command("queued-resources", "create", self.name, *flags)

    def delete(self) -> Command:
        return self._command("queued-resources", "delete", self.name, "--force")

    def upload(self, archive: Path) -> Command:
        """The command that copies a bundle to every worker."""
        return self._command("tpu-vm", "scp", str(archive), f"{self.name}:{_REMOTE_ARCHIVE}", "--worker=all")

    def start(self) -> Command:
        """The command that starts the uploaded bundle on every worker."""
        extract_script = f"tar -xzOf {_REMOTE_ARCHIVE} worker.sh > {_REMOTE_SCRIPT}"
        start_job = f"bash {_REMOTE_SCRIPT} start {_REMOTE_ARCHIVE}"
        return self._ssh("all", f"{extract_script} && {start_job}")

    def ask(self, workers: str, *arguments: str) -> Command:
        """The command that runs worker.sh on `workers`, an index or "all". A worker without the script prints `new`."""
        call_script = f"bash {_REMOTE_SCRIPT} {shlex.join(arguments)}"
        return self._ssh(workers, f"if [ -e {_REMOTE_SCRIPT} ]; then {call_script}; else echo new; fi")

    def fetch_state(self) -> str | None:
        """The resource's state, such as ACTIVE, or None if it does not exist."""
        details = self.fetch_state_details()
        if details is None:
            return None
        return details["state"]

    def fetch_state_details(self) -> dict[str, Any] | None:
        """The resource's state with the service's explanation, or None if it does not exist."""
        try:
            description = json.loads(run(self.describe()))
        except GcloudError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise
        if _owner(description) != self._run_id:
            raise UserError(
                f"The queued resource {self.name} was not made by this command.\nChoose another output_dir."
            )
        return description["state"]

    def _ssh(self, workers: str, script: str) -> Command:
        return self._command("tpu-vm", "ssh", self.name, f"--worker={workers}", f"--command={script}")

    def _command(self, *arguments: str) -> Command:
        command = ["gcloud", "compute", "tpus", *arguments, f"--zone={self._settings.zone}"]
        if self._settings.project:
            command.append(f"--project={self._settings.project}")
        command.append("--quiet")
        return command


def _resource_name(run_dir: str, run_id: str) -> str:
    """A name that the cloud accepts and a person recognises, such as mlm-my-run-0123456789."""
    run_name = run_dir.rpartition("/")[2].lower()
    words = re.findall(r"[a-z0-9]+", run_name[:_MAX_RUN_NAME_CHARACTERS])
    return "-".join(["mlm", *words, run_id])


def _owner(description: dict[str, Any]) -> str | None:
    """The id of the run that created a queued resource, from its label."""
    node_specs = description.get("tpu", {}).get("nodeSpec", [{}])
    labels = node_specs[0].get("node", {}).get("labels", {})
    return labels.get(_OWNER_LABEL)


def run(command: Command) -> bytes:
    """Run a gcloud command, and return its standard output."""
    short_command = shlex.join(command[:5])
    try:
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_TIMEOUT_SECONDS)
    except FileNotFoundError:
        raise UserError(
            "gcloud is not installed.\nInstall the Google Cloud CLI, and run `gcloud auth login`."
        ) from None
    except subprocess.TimeoutExpired:
        raise GcloudError(f"`{short_command}` timed out.\nCheck the connection.") from None
    if result.returncode != 0:
        stderr = result.stderr.decode(errors="replace").strip()
        raise GcloudError(
            f"`{short_command}` failed:\n{stderr[-_MAX_STDERR_CHARACTERS:]}\nFix that, and run the same command again."
        )
    return result.stdout
