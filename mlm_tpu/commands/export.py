"""`export`: any checkpoint of a run as a Hugging Face folder."""

from mlm_tpu import console, storage
from mlm_tpu.errors import UserError
from mlm_tpu.hf.exporting import write_model
from mlm_tpu.models.network import Network
from mlm_tpu.runs.folder import Manifest, Run
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tracking.jsonl import loss_at, read_metrics
from mlm_tpu.training.checkpoints import Checkpoints


def export(location: str, target: str, step: str | None) -> int:
    """Returns the step that it wrote: the one named, the best, or the latest."""
    run, folder = Run(location), storage.locate(target)
    manifest, checkpoints = run.manifest(), Checkpoints(run.checkpoints)
    steps = checkpoints.steps()
    if not manifest or not steps:
        raise UserError(f"{run.folder} holds no checkpoint.\nGive the output_dir of a run that has saved one.")
    if folder.is_file() or storage.children(folder):
        raise UserError(f"{folder} exists and is not an empty folder.\nExport to a new one.")
    if step == "best":
        step = str(checkpoints.position(steps[-1]).best_step or "")
        if not step:
            raise UserError("The run has no best step, since it has not been evaluated.\nLeave out --step.")
    chosen = {str(number): number for number in steps}.get(step or str(steps[-1]))
    if chosen is None:
        raise UserError(f"The run has no checkpoint of step {step}.\nUse best, or one of {', '.join(map(str, steps))}.")
    write_step(run, manifest, checkpoints, chosen, folder)
    return chosen


def write_step(run: Run, manifest: Manifest, checkpoints: Checkpoints, step: int, folder: storage.Location) -> None:
    with console.progress_bar(f"Exporting step {step:,}"):
        weights = checkpoints.weights_on_host(step, Network(manifest.spec).shapes)
        loss = loss_at(read_metrics(run.metrics), step, "validation")
        write_model(folder, manifest.spec, weights, Tokenizer.open(run.tokenizer), manifest.config, step, loss)
