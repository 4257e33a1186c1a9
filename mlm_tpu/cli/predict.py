"""The commands that use a trained model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlm_tpu import console
from mlm_tpu.cli.arguments import AsJson
from mlm_tpu.inference.overlong import Overlong

if TYPE_CHECKING:
    import numpy as np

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
    from mlm_tpu.commands.predict import load_model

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
    model: ModelName, file: FileName, keys: ReadingKeys = None, output: Output = None, overlong: IfOverlong = "error"
) -> None:
    """Write a vector for each record, in order."""
    from mlm_tpu.commands import predict

    predict.require_new_file(output)
    ids, texts = predict.read_records(file, keys or ())
    _write(ids, "embedding", predict.load_model(model).embed(texts, overlong=overlong), output)


@commands.command()
def score(
    model: ModelName, file: FileName, keys: ReadingKeys = None, output: Output = None, overlong: IfOverlong = "error"
) -> None:
    """Write each record's pseudo-log-likelihood."""
    from mlm_tpu.commands import predict

    predict.require_new_file(output)
    ids, texts = predict.read_records(file, keys or ())
    _write(ids, "score", predict.load_model(model).score(texts, overlong=overlong), output)


def _write(ids: list[str], name: str, values: "np.ndarray", output: Path | None) -> None:
    from mlm_tpu.commands import predict

    if output:
        predict.write_results(output, ids, name, values)
        return
    for line in predict.json_lines(ids, name, values):
        print(line)
