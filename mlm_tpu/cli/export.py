"""The `export` command."""

from typing import Annotated

import typer

from mlm_tpu.errors import UserError
from mlm_tpu.hf.export_options import Dtype, ExportOptions, SentencePooling

commands = typer.Typer()


@commands.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's output_dir.")],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new folder, or hf://owner/name to upload.")],
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Default: the latest.")] = None,
    average: Annotated[
        int, typer.Option(min=1, metavar="N", help="The mean of the last N checkpoints up to that step.")
    ] = 1,
    dtype: Annotated[Dtype, typer.Option(help="That of the weights.")] = "float32",
    sentence_transformers: Annotated[
        bool, typer.Option("--sentence-transformers", help="Let Sentence Transformers give the vectors of `embed`.")
    ] = False,
    pooling: Annotated[SentencePooling | None, typer.Option(help="For Sentence Transformers. Default: mean.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Upload to a public repository.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Replace the model that the repository holds.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face folder, or upload it to the Hub."""
    from mlm_tpu.hf.uploading import HubTarget, is_hub_location, repository_name

    if pooling and not sentence_transformers:
        raise UserError("--pooling has no effect without --sentence-transformers.\nAdd that, or remove --pooling.")
    is_upload = is_hub_location(folder)
    for flag, is_given in {"--public": public, "--replace": replace}.items():
        if is_given and not is_upload:
            raise UserError(f"{flag} has no effect on a folder.\nExport to hf://owner/name, or remove {flag}.")
    target = HubTarget(repository_name(folder), public, replace) if is_upload else folder
    options = ExportOptions(dtype, pooling=(pooling or "mean") if sentence_transformers else None)

    from mlm_tpu.commands.export import describe_steps, export_run

    steps = export_run(run, target, step, average, options)
    visibility = f", which is {'public' if public else 'private'}" if is_upload else ""
    print(f"{describe_steps(steps)} is in {folder}{visibility}")
