"""Opening what `model.init_from` or `MODEL` names: a run, `RUN@STEP`, a Hugging Face folder or a Hub name."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlm_tpu import console, storage
from mlm_tpu.errors import UserError
from mlm_tpu.hf.pretrained import Pretrained, open_pretrained
from mlm_tpu.hf.tokenizer_files import with_exported_template
from mlm_tpu.hf.weight_names import GENERATOR_FOLDER
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.model_code import ModelCode
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.runs.side_files import read_summary
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.training.checkpoint_steps import complete_steps

_RUN_AT_STEP = re.compile(r"(.+)@([0-9]{1,18})")
_MODEL_SUFFIXES = (".json", ".safetensors")
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model")


class RunCheckpoint(NamedTuple):
    run: RunFolder
    manifest: Manifest
    step: int

    @property
    def spec(self) -> ModelSpec:
        return self.manifest.at_step(self.step).spec


def open_model(source: str, key: str = "model.init_from", block: ModelCode | None = None) -> Pretrained:
    """`key` is what errors call the source, and `block` is the one that the user's config names."""
    checkpoint = find_checkpoint(source, key)
    if checkpoint:
        block = _block_of_run(checkpoint.manifest, block)
        pretrained = _open_checkpoint(checkpoint._replace(manifest=checkpoint.manifest.with_block(block)), source, key)
    else:
        run, _ = find_run(source, key)
        block = _block_of_run(run.read_manifest() if run else None, block)
        pretrained = _open_folder(str(run.hf) if run else source, source, key)
    return replace(pretrained, spec=replace(pretrained.spec, block=block)) if block else pretrained


def _block_of_run(manifest: Manifest | None, configured: ModelCode | None) -> ModelCode | None:
    """If the config names the same code, its block stands in for the run's. That of a run in a bucket may not run."""
    stored = manifest.spec.block if manifest else None
    return configured if configured == stored else stored


def find_checkpoint(source: str, key: str) -> RunCheckpoint | None:
    """That of the step which the source names, or else of the step that its run exported, or else the latest.

    None if a Hugging Face folder must be read: the source is no run, or only its export is left of that step.
    """
    run, step = find_run(source, key)
    if run is None:
        return None
    manifest = run.read_manifest()
    steps = complete_steps(run.checkpoints)
    exported_step = _exported_step(run, manifest, steps)
    if step is None:
        step = max(steps, default=None) if exported_step is None else exported_step

    if manifest and step is not None and step in steps:
        return RunCheckpoint(run, manifest, step)
    if step == exported_step and (run.hf / "model.safetensors").exists():
        return None
    if not steps:
        raise UserError(f"{key}: {run.path} holds no checkpoint.\nGive a run that has saved one.")
    if not manifest:
        raise UserError(f"{key}: {run.manifest} is missing.\nRestore it from a copy.")
    raise UserError(
        f"{key}: {run.path} has no checkpoint of step {step}.\n"
        f"Put one of these steps after an @: {', '.join(map(str, steps))}."
    )


def open_model_tokenizer(source: str, key: str = "model.init_from", lowercase: bool | None = None) -> Tokenizer:
    """The tokenizer of what `open_model` opens. No weight is read."""
    run, _ = find_run(source, key)
    location = str(run.hf) if run else source
    manifest = run.read_manifest() if run else None
    if run and manifest and run.tokenizer.exists():
        tokenizer = with_exported_template(Tokenizer.open(run.tokenizer), manifest.spec, manifest.config)
    elif _is_in_bucket(location):
        with _downloaded(location, _TOKENIZER_SUFFIXES, key) as copy:
            try:
                tokenizer = load_tokenizer(str(copy), key, lowercase)
            except UserError as error:
                raise UserError(str(error).replace(str(copy), location)) from None
    else:
        tokenizer = load_tokenizer(location, key, lowercase)
    return replace(tokenizer, origin=replace(tokenizer.origin, source=source))


def require_another_run(source: str, output_dir: str, key: str = "model.init_from") -> None:
    location, _ = split_step(source)
    if _real_path(location) == _real_path(output_dir):
        raise UserError(
            f"{key} is the run's own output_dir, {output_dir}.\n"
            "Choose another output_dir. To resume the run, give it the config that it began with."
        )


def _real_path(location: str) -> str:
    path = storage.locate(location)
    return os.path.realpath(path) if isinstance(path, Path) else str(path)


def split_step(source: str) -> tuple[str, int | None]:
    """A folder whose own name ends in `@STEP` is taken as it is."""
    match = _RUN_AT_STEP.fullmatch(source)
    if not match or storage.locate(source).exists():
        return source, None
    return match[1], int(match[2])


def find_run(source: str, key: str) -> tuple[RunFolder | None, int | None]:
    """The run and the step that the source names. Either may be None."""
    location, step = split_step(source)
    folder = RunFolder(location)
    is_run = folder.manifest.exists() or folder.hf.exists()
    if is_run and not (folder.path / "config.json").exists():
        return folder, step
    if step is not None:
        raise UserError(f"{key}: {source} names a step, but {location} is not a run.\nGive a run's output_dir.")
    return None, None


def _exported_step(run: RunFolder, manifest: Manifest | None, steps: list[int]) -> int | None:
    """None for a run that has not ended, or has gone on since."""
    summary = read_summary(run)
    if summary:
        return summary["exported_step"] if summary["steps"] >= max(steps, default=0) else None
    if not (manifest and steps and run.hf.exists()):
        return None

    from mlm_tpu.training.checkpoints import Checkpoints  # It needs JAX.

    # The summary is lost, but the last checkpoint knows the step too.
    return Checkpoints(run.checkpoints).progress(steps[-1]).step_to_export(manifest.config.train)


def _open_folder(location: str, source: str, key: str) -> Pretrained:
    if not _is_in_bucket(location):
        return open_pretrained(location, key)
    with _downloaded(location, _MODEL_SUFFIXES, key) as copy:
        return open_pretrained(source, key, copy)


def _open_checkpoint(checkpoint: RunCheckpoint, source: str, key: str) -> Pretrained:
    from mlm_tpu.commands.export import export_step  # It needs JAX.

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "hf")
        export_step(checkpoint.run, checkpoint.manifest, checkpoint.step, copy, activity="Loading")
        return open_pretrained(source, key, copy)


def _is_in_bucket(location: str) -> bool:
    return storage.is_remote(storage.locate(location))


@contextmanager
def _downloaded(location: str, suffixes: tuple[str, ...], key: str) -> Iterator[Path]:
    """A temporary copy of those files of a folder in a bucket that have these suffixes, and of its generator's."""
    children = {file.name: file for file in storage.children(storage.locate(location))}
    files = {name: file for name, file in children.items() if name.endswith(suffixes)}
    if not files:
        raise UserError(f"{key}: {location} holds no model.\nGive a run, or a folder that Transformers has saved.")
    if GENERATOR_FOLDER in children:
        generator_files = storage.children(children[GENERATOR_FOLDER])
        files |= {f"{GENERATOR_FOLDER}/{file.name}": file for file in generator_files if file.name.endswith(suffixes)}
    with tempfile.TemporaryDirectory() as folder:
        with console.progress_bar(f"Downloading {location}"):
            for name, file in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                with file.open("rb") as reader, Path(folder, name).open("wb") as writer:
                    shutil.copyfileobj(reader, writer, 1 << 24)
        yield Path(folder)
