"""The `launch` command."""

import json
import shlex
import signal
from typing import Annotated

import typer

from mlm_tpu import console, signals
from mlm_tpu.cli.arguments import ConfigName, Overrides, SliceName, read_config
from mlm_tpu.config.schema import Config
from mlm_tpu.config.validation import require_training_data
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
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the config, and print the commands.")] = False,
    status: Annotated[bool, typer.Option("--status", help="Show the state of the slice and the run.")] = False,
    logs: Annotated[bool, typer.Option("--logs", help="Print the first worker's log.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Save, and delete the slice unless it is kept.")] = False,
    gke: Annotated[bool, typer.Option("--gke", help="Print a JobSet for GKE, and create nothing.")] = False,
    local: Annotated[
        int | None, typer.Option(min=1, max=_MAX_LOCAL_PROCESSES, metavar="N", help="Rehearse with N processes here.")
    ] = None,
) -> None:
    """Train on a TPU slice, or attach to the run that is there."""
    flag_overrides = _as_overrides(tpu=tpu, zone=zone, project=project, spot=spot, keep=keep)
    all_overrides = [*(overrides or ()), *flag_overrides]
    loaded_config = read_config(config, all_overrides)
    action = _chosen_action(status=status, logs=logs, stop=stop, gke=gke, local=local is not None)
    if local is not None:
        require_training_data(loaded_config)
        _launch_locally([config, *all_overrides], local, dry_run=dry_run)
    elif action == "gke":
        _print_jobset(loaded_config)
    elif action == "train":
        _train_on_slice(loaded_config, dry_run=dry_run)
    else:
        _control_slice(loaded_config, action, dry_run=dry_run)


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


def _print_jobset(config: Config) -> None:
    from mlm_tpu.commands.launch_checks import check_offline
    from mlm_tpu.tpu.chips import Slice
    from mlm_tpu.tpu.gke import jobset_manifest
    from mlm_tpu.tpu.reachability import require_reachable

    require_reachable(config)
    manifest = jobset_manifest(config)
    check_offline(config, Slice.named(str(config.launch.tpu)))
    print(manifest, end="")


def _print_commands(config: Config, action: str) -> None:
    from mlm_tpu.tpu.launching.dry_run import commands_of

    print("\n".join(map(shlex.join, commands_of(config, action))))


def _train_on_slice(config: Config, *, dry_run: bool) -> None:
    from mlm_tpu.commands import launch_checks
    from mlm_tpu.tpu.launching.launcher import Launcher
    from mlm_tpu.tpu.launching.resource import requested_slice
    from mlm_tpu.tpu.launching.setting_checks import check_launch_settings
    from mlm_tpu.tpu.reachability import require_reachable

    require_reachable(config)
    check_launch_settings(config.launch)
    tpu_slice = requested_slice(config.launch)
    launch_checks.check_offline(config, tpu_slice)
    if dry_run:
        _print_commands(config, "train")
        return
    with console.on_stdout(), signals.handling(signals.stop_at_once, signal.SIGTERM):
        Launcher(config, lambda: launch_checks.check_in_cloud(config, tpu_slice)).train()


def _control_slice(config: Config, action: str, *, dry_run: bool) -> None:
    """It makes none of training's checks, so that any config with the run's output_dir can stop its slice."""
    from mlm_tpu.tpu.launching import control
    from mlm_tpu.tpu.reachability import require_output_in_bucket

    require_output_in_bucket(config)
    if dry_run:
        _print_commands(config, action)
    elif action == "status":
        print(control.status(config))
    elif action == "logs":
        print(control.logs(config), end="")
    else:
        with console.on_stdout(), signals.handling(signals.stop_at_once, signal.SIGTERM):
            control.stop(config)
