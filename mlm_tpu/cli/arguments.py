"""Arguments that several commands take."""

from typing import Annotated

import typer

from mlm_tpu.cli.completion import complete_config, complete_override
from mlm_tpu.config.loading import load_config
from mlm_tpu.config.schema import Config
from mlm_tpu.config.validation import require_training_data

ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset's name.", autocompletion=complete_config)
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=200.", autocompletion=complete_override),
]
SliceName = Annotated[str | None, typer.Option("--tpu", metavar="SLICE", help="Such as v5e-16.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def read_config(name: str, overrides: list[str] | None) -> Config:
    """A command has no data in memory, so a config without any is refused before the slow imports."""
    config = load_config(name, overrides or ())
    if not config.evaluations:
        require_training_data(config)
    return config
