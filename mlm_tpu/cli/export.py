"""The `export` command."""

from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's output_dir.")],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new folder.")],
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Default: the latest.")] = None,
    average: Annotated[
        int, typer.Option(min=1, metavar="N", help="The mean of the last N checkpoints up to that step.")
    ] = 1,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    from mlm_tpu.commands.export import export, export_average

    if average == 1:
        print(f"Step {export(run, folder, step)} is in {folder}")
        return
    steps = export_average(run, folder, step, average)
    print(f"The mean of the steps {', '.join(map(str, steps))} is in {folder}")
