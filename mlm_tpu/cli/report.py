"""The `report` command."""

from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def report(run: Annotated[str, typer.Argument(metavar="RUN", help="A run's output_dir.")]) -> None:
    """Write a run's curves and samples as one HTML page, also while it trains."""
    from mlm_tpu.commands.report import write_report
    from mlm_tpu.runs.folder import RunFolder

    folder = RunFolder(run)
    write_report(folder)
    print(f"The report is {folder.report}")
