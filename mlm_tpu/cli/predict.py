"""The commands that use a trained model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from mlm_tpu import console
from mlm_tpu.cli.arguments import AsJson
from mlm_tpu.inference.overlong import Overlong

commands = typer.Typer()

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A run, a Hugging Face folder or a Hub name.")]
FileName = Annotated[str, typer.Argument(metavar="FILE", help="In any format that data.train takes.")]
Reading = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.column=text.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="A new .npz, .npy or .jsonl file. Default: print.")]
IfOverlong = Annotated[Overlong, typer.Option(help="What to do with a record that is longer than the model allows.")]


@commands.command()
def fill(
    model: ModelName,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="With [MASK] or <mask> for each blank.")],
    top_k: Annotated[int, typer.Option(min=1, help="Candidates for each blank.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Show the likeliest tokens for each blank, or for T5 the likeliest spans."""
    from mlm_tpu.commands.predict import load_model

    blanks = load_model(model).fill(text, top_k)
    if as_json:
        return print(json.dumps(blanks))
    for number, candidates in enumerate(blanks, 1):
        print(f"Blank {number}:")
        for candidate in candidates:
            print(f"  {candidate['probability']:7.2%}  {console.printable(candidate['text'])}")


def _for_each_record(method: str, result: str) -> Callable[..., None]:
    def command(
        model: ModelName,
        file: FileName,
        reading: Reading = None,
        output: Output = None,
        overlong: IfOverlong = "error",
    ) -> None:
        from mlm_tpu.commands import predict

        predict.require_new(output)
        ids, texts = predict.read_rows(file, reading or ())
        values = getattr(predict.load_model(model), method)(texts, overlong=overlong)
        if output:
            return predict.write_results(output, ids, result, values)
        for line in predict.as_lines(ids, result, values):
            print(line)

    return command


commands.command("embed", help="Write a vector for each record, in order.")(_for_each_record("embed", "embedding"))
commands.command("score", help="Write each record's pseudo-log-likelihood.")(_for_each_record("score", "score"))
