"""The `launch` command."""

import json
import shlex
from typing import Annotated

import typer

from mlm_tpu import console
from mlm_tpu.cli.arguments import ConfigName, Overrides, SliceName
from mlm_tpu.config.loading import load_config
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.redaction import HIDDEN, redact

_MAX_LOCAL_PROCESSES = 256

commands = typer.Typer()


@commands.command()
def launch(
    config: ConfigName,
    overrides: Overrides = None,
    tpu: SliceName = None,
    zone: Annotated[str | None, typer.Option(help="Such as us-west4-a.")] = None,
    project: Annotated[str | None, typer.Option(help="Default: gcloud's own.")] = None,
    spot: Annotated[bool, typer.Option("--spot", help="Ask for a spot slice.")] = False,
    keep: Annotated[bool, typer.Option("--keep", help="Do not delete the slice afterwards.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the commands, and run none.")] = False,
    status: Annotated[bool, typer.Option("--status", help="Show the state of the slice and the run.")] = False,
    logs: Annotated[bool, typer.Option("--logs", help="Print the first worker's log.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Save a checkpoint, and delete the slice.")] = False,
    local: Annotated[
        int | None, typer.Option(min=1, max=_MAX_LOCAL_PROCESSES, metavar="N", help="Run N processes on this machine.")
    ] = None,
) -> None:
    """Train on a TPU slice, or attach to the run that is there."""
    flag_overrides = _as_overrides(tpu=tpu, zone=zone, project=project, spot=spot, keep=keep)
    all_overrides = [*(overrides or ()), *flag_overrides]
    loaded_config = load_config(config, all_overrides)
    action = _chosen_action(status=status, logs=logs, stop=stop, local=local is not None)
    if local is not None:
        _launch_locally([config, *all_overrides], local, dry_run=dry_run)
    else:
        _launch_on_slice(loaded_config, action, dry_run=dry_run)


def _as_overrides(**flags: str | bool | None) -> list[str]:
    """The flags that were passed, as overrides of the config's launch section."""
    return [f"launch.{key}={json.dumps(value)}" for key, value in flags.items() if value]


def _chosen_action(**flags: bool) -> str:
    """The name of the one action flag that was passed, or "train" if none was."""
    chosen = [name for name, passed in flags.items() if passed]
    if len(chosen) > 1:
        raise UserError(f"--{chosen[0]} and --{chosen[1]} cannot be combined.\nPass only one of them.")
    return chosen[0] if chosen else "train"


def _launch_locally(train_arguments: list[str], processes: int, *, dry_run: bool) -> None:
    from mlm_tpu.tpu import local

    if dry_run:
        for command in local.commands(list(map(_without_secrets, train_arguments)), processes, local.free_address()):
            print(shlex.join(command))
        return
    exit_status = local.train(train_arguments, processes)
    raise typer.Exit(exit_status)


def _without_secrets(argument: str) -> str:
    name = argument.partition("=")[0].strip()
    may_set_variables = "=" in argument and name in ("launch", "launch.env")
    return f"{name}={HIDDEN}" if may_set_variables else redact(argument)


def _launch_on_slice(config: Config, action: str, *, dry_run: bool) -> None:
    from mlm_tpu.tpu.launcher import Launcher

    launcher = Launcher(config)
    if action == "train":  # Any config may stop a slice.
        from mlm_tpu.commands.stages.checks import check_config_on_slice

        check_config_on_slice(config, launcher.slice)
    with console.on_stdout():
        if dry_run:
            print("\n".join(launcher.dry_run(action)))
        elif action == "status":
            print(launcher.status())
        elif action == "logs":
            log = launcher.logs()
            if log:
                print(log)
        elif action == "stop":
            launcher.stop()
        else:
            launcher.train()
