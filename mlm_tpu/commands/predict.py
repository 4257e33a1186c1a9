"""`fill`, `embed` and `score`: loading a model from a run, a folder or the Hub, and reading and writing their files."""

import io
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache
from mlm_tpu.commands.stages.sources import find_corpora
from mlm_tpu.config.loading import load_config
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.config.yaml_nodes import quote_key
from mlm_tpu.distributed import devices
from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.errors import UserError
from mlm_tpu.hf.converting import from_hf
from mlm_tpu.hf.pretrained import open_pretrained
from mlm_tpu.inference.model import LoadedModel
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.training.checkpoints import Checkpoints

_READING_KEYS = [f"data.{key}" for key in ReadingOptions.model_fields if key != "holdout_by"]


def load_model(model: str | os.PathLike[str]) -> LoadedModel:
    """From a run (its exported step once it has ended, else its latest), a Hugging Face folder or a Hub name."""
    devices.set_up_platform("auto")
    devices.enable_compilation_cache(Cache.at(None).programs)
    source = os.fspath(model)
    folder = RunFolder(source)
    manifest = folder.read_manifest()
    checkpoints = Checkpoints(folder.checkpoints)
    steps = checkpoints.steps() if manifest else []
    if manifest and steps:
        step = checkpoints.progress(steps[-1]).step_to_export(manifest.config.train)
        network = Network(manifest.spec)
        weights = checkpoints.weights_on_host(step, network.shapes)
        return _on_local_devices(network.spec, weights, Tokenizer.open(folder.tokenizer))

    if folder.hf.exists():
        source = str(folder.hf)
    pretrained = open_pretrained(source, "MODEL")
    network = Network(pretrained.spec)
    return _on_local_devices(network.spec, from_hf(network, pretrained.read_tensor), load_tokenizer(source, "MODEL"))


def _on_local_devices(spec: ModelSpec, weights: Weights, tokenizer: Tokenizer) -> LoadedModel:
    """Each device has all the weights, and a share of each batch's rows."""
    placement = Placement(Mesh(np.array(jax.local_devices()).reshape(-1, 1, 1), ("data", "fsdp", "tensor")))
    return LoadedModel(Runner(spec, placement), jax.device_put(weights, placement.replicated), tokenizer)


def read_records(file: str, overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """The id and the text of every record, empty ones too. An id is FASTA's, or else the record's line or row."""
    for override in overrides:
        key = override.partition("=")[0]
        if key not in _READING_KEYS:
            raise UserError(f"{quote_key(key)} has no effect here.\nSet only: {', '.join(_READING_KEYS)}.")
    # Any preset would serve: only its reading options count, and those are the defaults.
    settings = load_config("demo", [*overrides, f"data.train={json.dumps(file, ensure_ascii=False)}"]).data
    [corpus] = find_corpora(settings, "train", key="FILE")

    context = ReadContext(corpus.options)
    ids = []
    texts = []
    for record in corpus.raw_records(corpus.files, context):
        place = context.where(record.place) if len(corpus.files) > 1 else str(record.place)
        ids.append(record.label or place)
        texts.append(corpus.apply_transform(record, context) if record.text else "")
        if len(ids) == corpus.options.max_records:
            break

    skipped = context.counts["skipped"]
    if not ids:
        raise corpus.empty_error(skipped)
    if skipped:
        console.warn(f"{skipped:,} bad row(s) are skipped, and have no result.")
    return ids, texts


def require_new_file(output: Path | None) -> None:
    if output and output.exists():
        raise UserError(f"{output} exists.\nWrite to a new file.")


def json_lines(ids: list[str], name: str, values: np.ndarray) -> Iterator[str]:
    """An empty record's NaN becomes null."""
    for record_id, value in zip(ids, values, strict=True):
        yield json.dumps({"id": record_id, name: None if math.isnan(value.sum()) else value.tolist()})


def write_results(output: Path, ids: list[str], name: str, values: np.ndarray) -> None:
    content = io.BytesIO()
    if output.suffix == ".npz":
        np.savez(content, allow_pickle=False, **{"ids": np.array(ids), f"{name}s": values})
    elif output.suffix == ".npy":
        np.save(content, values)
    else:
        content.writelines(f"{line}\n".encode() for line in json_lines(ids, name, values))
    storage.write_bytes(output, content.getvalue())
    console.say(f"The {name}s of {len(ids):,} row(s) are in {output}")
