"""Arguments that several commands take."""

from typing import Annotated

import typer

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset's name.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=200.")]
SliceName = Annotated[str | None, typer.Option("--tpu", metavar="SLICE", help="Such as v5e-16.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
