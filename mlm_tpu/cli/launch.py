"""The `launch` command."""

import json
import shlex
from typing import Annotated

import typer

from mlm_tpu import console
from mlm_tpu.cli.arguments import ConfigName, Overrides, SliceName
from mlm_tpu.config.loading import load_config
from mlm_tpu.errors import UserError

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
    local: Annotated[int | None, typer.Option(min=1, metavar="N", help="Run N processes on this machine.")] = None,
) -> None:
    """Train on a TPU slice, or attach to the run that is there."""
    flags = {"tpu": tpu, "zone": zone, "project": project, "spot": spot, "keep": keep}
    given = [*(overrides or ()), *(f"launch.{key}={json.dumps(value)}" for key, value in flags.items() if value)]
    loaded = load_config(config, given)
    actions = [name for name, asked in (("status", status), ("logs", logs), ("stop", stop), ("local", local)) if asked]
    if len(actions) > 1:
        raise UserError(f"--{actions[0]} and --{actions[1]} do not go together.\nPass one.")
    if local:
        from mlm_tpu.tpu import local as here

        if not dry_run:
            raise typer.Exit(here.train([config, *given], local))
        return print("\n".join(map(shlex.join, here.commands([config, *given], local, here.free_address()))))

    from mlm_tpu.tpu.launcher import Launcher

    launcher, action = Launcher(loaded), next(iter(actions), "train")
    with console.on_stdout():
        if printed := "\n".join(launcher.commands(action)) if dry_run else getattr(launcher, action)():
            print(printed)
