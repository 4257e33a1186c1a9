"""The workers' environment: their Python version, packages, Docker image and environment variables."""

import re
import shlex
import sys
from collections.abc import Sequence
from importlib import metadata

from mlm_tpu import heartbeat
from mlm_tpu.config.schema import LaunchConfig
from mlm_tpu.errors import UserError
from mlm_tpu.redaction import HIDDEN
from mlm_tpu.tpu.agent.protocol import HEARTBEAT_FILE


def settings_script(launch: LaunchConfig) -> str:
    """The text of settings.sh, which job.sh sources.

    Users' values reach a worker in this file alone, never on a command line that a second shell would parse.
    """
    environment = {"PYTHONUNBUFFERED": "1", heartbeat.FILE_VARIABLE: HEARTBEAT_FILE} | launch.env
    variables = [f"{name}={value}" for name, value in environment.items()]
    docker_flags = [f"--env={name}" for name in environment]
    return (
        f"python_version={sys.version_info.major}.{sys.version_info.minor}\n"
        f"image={shlex.quote(launch.image or '')}\n"
        f"variables=({shlex.join(variables)})\n"
        f"docker_flags=({shlex.join(docker_flags)})\n"
    )


def requirements_text(extra_packages: Sequence[str], our_extras: Sequence[str] = ()) -> str:
    """The text of requirements.txt."""
    for package in extra_packages:
        if HIDDEN in package:
            raise UserError(
                f"launch.packages has {package}, since a run stores no credentials.\nGive launch.packages again."
            )
    return "\n".join([*_pinned_dependencies(), *_requirements_of(our_extras), *extra_packages])


def _pinned_dependencies() -> list[str]:
    """Our direct dependencies at their installed versions, so that every new slice runs what was tried locally."""
    pinned = []
    for requirement in metadata.requires("mlm-tpu") or ():
        name, extras = re.findall(r"^([\w.-]+)(\[.*?\])?", requirement)[0]
        is_optional = "extra ==" in requirement
        if is_optional or not _is_installed(name):
            continue
        if name == "jax":
            extras = "[tpu]"
        pinned.append(f"{name}{extras}=={metadata.version(name)}")
    return pinned


def _requirements_of(extras: Sequence[str]) -> list[str]:
    requirements = [line.partition(";") for line in metadata.requires("mlm-tpu") or ()]
    return [requirement for requirement, _, marker in requirements if any(repr(name) in marker for name in extras)]


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))
