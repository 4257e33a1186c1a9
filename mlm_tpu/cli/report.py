"""The `report` command."""

from typing import Annotated

import typer

commands = typer.Typer()

_DEFAULT_COMPARISON = "comparison.html"


@commands.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="A run's output_dir. Give several to compare them.")],
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help=f"Default: RUN/report.html, or for several {_DEFAULT_COMPARISON}."
        ),
    ] = None,
) -> None:
    """Write a run's curves and samples, or a comparison of several runs, as one HTML page. Runs may be training."""
    from mlm_tpu import storage
    from mlm_tpu.commands.compare import write_comparison
    from mlm_tpu.commands.report import write_report
    from mlm_tpu.runs.folder import RunFolder

    folders = [RunFolder(run) for run in runs]
    if len(folders) == 1:
        target = folders[0].report if output is None else storage.locate(output)
        write_report(folders[0], target)
        print(f"The report is {target}")
    else:
        target = storage.locate(_DEFAULT_COMPARISON if output is None else output)
        write_comparison(folders, target)
        print(f"The comparison is {target}")
