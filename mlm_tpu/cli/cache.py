"""The commands that manage the cache."""

import json
from typing import Annotated

import typer

from mlm_tpu.cli.arguments import AsJson

commands = typer.Typer(name="cache", rich_markup_mode=None)

CacheDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="A run's data.cache_dir, local or gs://. Default: your own cache.")
]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="From `cache list`, or a kind such as programs.")]


@commands.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    """List or remove token stores, tokenizers and compiled programs."""
    if context.invoked_subcommand is None:
        list_entries()


@commands.command("list")
def list_entries(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """Show what the cache holds, with sizes."""
    from mlm_tpu.commands.cache import describe_cache, list_cache

    listing = list_cache(cache_dir)
    print(json.dumps(listing) if as_json else "\n".join(describe_cache(listing)))


@commands.command()
def remove(names: Names, cache_dir: CacheDir = None) -> None:
    """Remove entries. Whatever a run needs is built again."""
    from mlm_tpu.commands.cache import remove_from_cache

    print("\n".join(remove_from_cache(cache_dir, names)))
