"""`fill`, `embed` and `score`: a model from a run, a folder or the Hub, on a file's records."""

import io
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache
from mlm_tpu.commands.data import corpora_of
from mlm_tpu.config.loading import load_config
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.distributed import devices
from mlm_tpu.errors import UserError
from mlm_tpu.hf.importing import Pretrained
from mlm_tpu.inference.model import Model
from mlm_tpu.models.network import Network
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.runs.folder import Run
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.training.checkpoints import Checkpoints

_READING_KEYS = [f"data.{key}" for key in ReadingOptions.model_fields if key != "holdout_by"]


def load_model(model: str | os.PathLike[str]) -> Model:
    """From a run (its exported step once it has ended, else its latest), a Hugging Face folder or a Hub name."""
    devices.require("auto")
    devices.keep_programs(Cache.at(None).programs)
    source = os.fspath(model)
    run = Run(source)
    manifest, checkpoints = run.manifest(), Checkpoints(run.checkpoints)
    if manifest and (steps := checkpoints.steps()):
        summary = storage.read_json(run.summary) if run.summary.exists() else {}
        step = summary["exported_step"] if summary.get("steps") == steps[-1] else steps[-1]
        weights = checkpoints.weights_on_host(step, Network(manifest.spec).shapes)
        return Model(manifest.spec, weights, Tokenizer.open(run.tokenizer))
    if run.hf.exists():
        source = str(run.hf)
    loaded = Pretrained(source, "MODEL")
    return Model(loaded.spec, loaded.weights(), load_tokenizer(source, "MODEL"))


def read_rows(file: str, overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """The id and the text of every row, empty ones too. An id is FASTA's, or else the row's place."""
    for override in overrides:
        if override.partition("=")[0] not in _READING_KEYS:
            raise UserError(f"{override} has no effect here.\nSet only: {', '.join(_READING_KEYS)}.")
    # Any preset would serve: only its reading options count, and those are the defaults.
    settings = load_config("demo", [*overrides, f"data.train={json.dumps(file, ensure_ascii=False)}"]).data
    [corpus] = corpora_of(settings, "train", "FILE")
    reading, ids, texts = ReadContext(corpus.options), [], []
    for row in corpus.raw_records(corpus.files, reading):
        ids.append(row.label or (reading.where(row.place) if len(corpus.files) > 1 else str(row.place)))
        texts.append(row.text and corpus.apply_transform(row, reading))
        if len(ids) == corpus.options.max_records:
            break
    if not ids:
        raise corpus.empty_error(reading.counts["skipped"])
    if reading.counts["skipped"]:
        console.warn(f"{reading.counts['skipped']:,} bad row(s) are skipped, and have no result.")
    return ids, texts


def require_new(output: Path | None) -> None:
    if output and output.exists():
        raise UserError(f"{output} exists.\nWrite to a new file.")


def as_lines(ids: list[str], name: str, values: np.ndarray) -> Iterator[str]:
    for record, value in zip(ids, values, strict=True):
        yield json.dumps({"id": record, name: None if math.isnan(value.sum()) else value.tolist()})


def write_results(output: Path, ids: list[str], name: str, values: np.ndarray) -> None:
    written = io.BytesIO()
    if output.suffix == ".npz":
        np.savez(written, allow_pickle=False, **{"ids": np.array(ids), f"{name}s": values})
    elif output.suffix == ".npy":
        np.save(written, values)
    else:
        written.writelines(f"{line}\n".encode() for line in as_lines(ids, name, values))
    storage.write_bytes(output, written.getvalue())
    console.say(f"The {name}s of {len(ids):,} row(s) are in {output}")
