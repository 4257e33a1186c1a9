"""`export`: any checkpoint of a run as a Hugging Face folder."""

from dataclasses import replace

from mlm_tpu import console, storage
from mlm_tpu.errors import UserError
from mlm_tpu.hf.configs import kept_fields, without_token_ids
from mlm_tpu.hf.exporting import write_model
from mlm_tpu.hf.pretrained import read_local_config
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tracking.jsonl import read_metrics
from mlm_tpu.training.checkpoints import Checkpoints


def export(location: str, target: str, wanted_step: str | None) -> int:
    """Returns the step that it wrote: the one that is named, "best", or else the latest."""
    folder = RunFolder(location)
    target_folder = storage.locate(target)
    manifest = folder.read_manifest()
    checkpoints = Checkpoints(folder.checkpoints)
    if not manifest or not checkpoints.steps():
        raise UserError(f"{folder.path} holds no checkpoint.\nGive the output_dir of a run that has saved one.")
    if target_folder.is_file() or storage.children(target_folder):
        raise UserError(f"{target_folder} exists and is not an empty folder.\nExport to a new one.")
    step = _choose_step(checkpoints, wanted_step)
    export_step(folder, manifest, step, target_folder)
    return step


def export_step(
    folder: RunFolder, manifest: Manifest, step: int, target: storage.Location, activity: str = "Exporting"
) -> None:
    with console.progress_bar(f"{activity} step {step:,}"):
        weights = Checkpoints(folder.checkpoints).weights_on_host(step, Network(manifest.spec).shapes)
        tokenizer = Tokenizer.open(folder.tokenizer)
        scores = _validation_scores(folder, step)
        write_model(target, _spec_with_hf_config(manifest), weights, tokenizer, manifest.config, step, scores)


def _validation_scores(folder: RunFolder, step: int) -> dict[str, float | None]:
    for line in read_metrics(folder.metrics):
        if line["step"] == step and line["split"] == "validation":
            return {name: value for name, value in line.items() if name not in ("step", "split")}
    return {}


def _spec_with_hf_config(manifest: Manifest) -> ModelSpec:
    """The first release did not store the config.json of `model.init_from`, so for its runs it is read again."""
    spec = manifest.spec
    settings = manifest.config.model
    if not settings.init_from or spec.hf_config:
        return spec
    fields = kept_fields(read_local_config(settings.init_from))
    if fields.get("model_type") != spec.model_type:
        console.warn(
            f"The run has no copy of the config.json of {settings.init_from}, and this machine has none either. "
            "Fields that training does not use, such as classifier_pooling, get their defaults in the export."
        )
        return spec
    return replace(spec, hf_config=without_token_ids(fields) if settings.resize_vocab else fields)


def _choose_step(checkpoints: Checkpoints, wanted: str | None) -> int:
    steps = checkpoints.steps()
    if not wanted:
        return steps[-1]
    if wanted == "best":
        best_step = checkpoints.progress(steps[-1]).best_step
        if not best_step:
            raise UserError("The run has no best step, since it has not been evaluated.\nLeave out --step.")
        wanted = str(best_step)
    names = [str(step) for step in steps]
    if wanted not in names:
        raise UserError(
            f"The run has no checkpoint of step {wanted}.\nSet --step to best, or to one of {', '.join(names)}."
        )
    return int(wanted)
