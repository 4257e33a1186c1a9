"""`export`: any checkpoint of a run, or the mean of several, as a Hugging Face folder or a model on the Hub."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlm_tpu import console, storage
from mlm_tpu.commands.export_record import training_record
from mlm_tpu.errors import UserError
from mlm_tpu.hf.configs import kept_fields, without_token_ids
from mlm_tpu.hf.export_options import DEFAULT_OPTIONS, ExportOptions
from mlm_tpu.hf.exporting import write_model
from mlm_tpu.hf.model_card import describe_own_block
from mlm_tpu.hf.pretrained import read_local_config
from mlm_tpu.hf.sentence_modules import require_same_embeddings
from mlm_tpu.hf.uploading import HubTarget, prepare_repository, upload
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.training.checkpoints import Checkpoints

_EXPORTING = "Exporting"


def export_run(
    location: str,
    target: str | HubTarget,
    wanted_step: str | None,
    average: int = 1,
    options: ExportOptions = DEFAULT_OPTIONS,
) -> list[int]:
    """Returns the steps whose mean it wrote. The last is the one that is named, "best", or else the latest."""
    folder, manifest = _open_run(location)
    checkpoints = Checkpoints(folder.checkpoints)
    steps = _steps_to_average(checkpoints.steps(), _choose_step(checkpoints, wanted_step), average)
    phase = manifest.at_step(steps[-1])
    if manifest.at_step(steps[0]) is not phase:
        console.warn("The checkpoints are of more than one phase. The export has the length and settings of the last.")
    if options.pooling:
        require_same_embeddings(phase.spec, Tokenizer.open(folder.tokenizer), options.pooling)

    if isinstance(target, HubTarget):
        _export_to_hub(folder, manifest, steps, target, options)
    else:
        _write(folder, manifest, steps, _new_folder(target), options)
    warn_of_own_block(phase.spec)
    return steps


def export_step(
    folder: RunFolder, manifest: Manifest, step: int, target: storage.Location, activity: str = _EXPORTING
) -> None:
    _write(folder, manifest, [step], target, DEFAULT_OPTIONS, activity)


def describe_steps(steps: list[int]) -> str:
    return f"Step {steps[0]}" if len(steps) == 1 else f"The mean of the steps {', '.join(map(str, steps))}"


def _export_to_hub(
    folder: RunFolder, manifest: Manifest, steps: list[int], target: HubTarget, options: ExportOptions
) -> None:
    prepare_repository(target)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "hf")
        _write(folder, manifest, steps, copy, replace(options, repository=target.repository))
        console.say(f"Uploading to {target.repository}")
        upload(copy, target, f"{describe_steps(steps)}, exported by mlm-tpu")


def _write(
    folder: RunFolder,
    manifest: Manifest,
    steps: list[int],
    target: storage.Location,
    options: ExportOptions,
    activity: str = _EXPORTING,
) -> None:
    checkpoints = Checkpoints(folder.checkpoints)
    shapes = Network(manifest.spec).shapes
    mean = _mean_weights(checkpoints, steps, shapes) if len(steps) > 1 else None
    with console.progress_bar(f"{activity} the mean" if mean else f"{activity} step {steps[0]:,}"):
        weights = mean or checkpoints.weights_on_host(steps[0], shapes)
        phase = manifest.at_step(steps[-1])
        tokenizer = Tokenizer.open(folder.tokenizer)
        record = training_record(folder, manifest, steps)
        write_model(target, _spec_with_hf_config(phase), weights, tokenizer, phase.config, record, options)


def warn_of_own_block(spec: ModelSpec) -> None:
    if spec.block:
        console.warn(describe_own_block(spec.block.name))


def _open_run(location: str) -> tuple[RunFolder, Manifest]:
    folder = RunFolder(location)
    manifest = folder.read_manifest()
    if not manifest or not Checkpoints(folder.checkpoints).steps():
        raise UserError(f"{folder.path} holds no checkpoint.\nGive the output_dir of a run that has saved one.")
    return folder, manifest


def _new_folder(target: str) -> storage.Location:
    folder = storage.locate(target)
    if folder.is_file() or storage.children(folder):
        raise UserError(f"{folder} exists and is not an empty folder.\nExport to a new one.")
    return folder


def _mean_weights(checkpoints: Checkpoints, steps: list[int], shapes: Weights) -> Weights:
    """One checkpoint is in memory at a time, beside the sum."""
    sums = {name: np.zeros(shape.shape, np.float64) for name, shape in shapes.items()}
    with console.progress_bar("Averaging", len(steps)) as bar:
        for step in steps:
            for name, weight in checkpoints.weights_on_host(step, shapes).items():
                sums[name] += weight
            bar.done += 1
    return {name: (total / len(steps)).astype(np.float32) for name, total in sums.items()}


def _steps_to_average(stored: list[int], last: int, count: int) -> list[int]:
    steps = [step for step in stored if step <= last]
    if len(steps) < count:
        raise UserError(
            f"--average is {count}, but the run has {len(steps)} checkpoint(s) up to step {last:,}.\n"
            "Lower it. A run keeps more with train.save_total_limit or train.keep_every."
        )
    return steps[-count:]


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
