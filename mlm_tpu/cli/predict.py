"""The commands that use a trained model."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from mlm_tpu import console
from mlm_tpu.cli.arguments import AsJson
from mlm_tpu.inference.choices import Overlong, Pooling, require_matching_score_options

commands = typer.Typer()

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A run, a Hugging Face folder or a Hub name.")]
FileName = Annotated[str, typer.Argument(metavar="FILE", help="In any format that data.train takes.")]
ReadingKeys = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.column=text.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="A new .npz, .npy or .jsonl file. Default: print.")]
IfOverlong = Annotated[Overlong, typer.Option(help="What to do with a record that is longer than the model allows.")]


@commands.command()
def fill(
    model: ModelName,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="With [MASK] or <mask> for each mask.")],
    top_k: Annotated[int, typer.Option(min=1, help="Candidates for each mask.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Show the likeliest tokens for each mask, or for T5 the likeliest spans."""
    from mlm_tpu.commands.load_model import load_model

    candidates_by_mask = load_model(model).fill(text, top_k)
    if as_json:
        print(json.dumps(candidates_by_mask))
        return
    for number, candidates in enumerate(candidates_by_mask, 1):
        print(f"Mask {number}:")
        for candidate in candidates:
            print(f"  {candidate['probability']:7.2%}  {console.printable(candidate['text'])}")


@commands.command()
def embed(
    model: ModelName,
    file: FileName,
    keys: ReadingKeys = None,
    output: Output = None,
    overlong: IfOverlong = "error",
    pooling: Annotated[Pooling, typer.Option(help="With none, a vector for each token.")] = "mean",
    layer: Annotated[int, typer.Option(help="0 is the embeddings, and -1 the last layer.")] = -1,
) -> None:
    """Write a vector for each record, in order."""
    from mlm_tpu.commands import predict_files

    with _until_the_reader_leaves():
        predict_files.embed(model, file, keys or (), output, overlong, pooling, layer)


@commands.command()
def score(
    model: ModelName,
    file: FileName,
    keys: ReadingKeys = None,
    output: Output = None,
    overlong: IfOverlong = "error",
    wild_type: Annotated[
        str | None, typer.Option(metavar="FASTA", help="FILE then has its variants, such as H24C or H24C:A40G.")
    ] = None,
    offset: Annotated[int, typer.Option(help="Is subtracted from the positions of the variants.")] = 0,
) -> None:
    """Write each record's pseudo-log-likelihood, or each variant's masked marginal score."""
    from mlm_tpu.commands import predict_files

    require_matching_score_options(wild_type is not None, overlong, offset)
    with _until_the_reader_leaves():
        if wild_type is None:
            predict_files.score(model, file, keys or (), output, overlong)
        else:
            predict_files.score_variants(model, file, keys or (), output, wild_type, offset)


@commands.command()
def predict(
    model: ModelName,
    file: FileName,
    keys: ReadingKeys = None,
    output: Output = None,
    max_length: Annotated[
        int | None, typer.Option(help="Tokens of an input. Default: as in fine-tuning, or all that fit.")
    ] = None,
    num_beams: Annotated[int | None, typer.Option(help="For T5. Default: as in fine-tuning, or 1.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="For T5. Default: as in fine-tuning, or 128.")] = None,
) -> None:
    """Write a fine-tuned model's class, number, tags or text for each row, in order."""
    from mlm_tpu.commands import predict_files

    with _until_the_reader_leaves():
        predict_files.predict(
            model, file, keys or (), output, max_length=max_length, num_beams=num_beams, max_new_tokens=max_new_tokens
        )


@contextmanager
def _until_the_reader_leaves() -> Iterator[None]:
    """A closed pipe, as after `| head`, is no failure."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again as it exits.
