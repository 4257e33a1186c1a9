"""Opening a model on the Hub or in a folder. It needs neither PyTorch nor JAX."""

import os
import posixpath
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, in which many models are stored)
import numpy as np
from safetensors import SafetensorError, safe_open

from mlm_tpu import console, storage
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.hf.configs import MODEL_TYPES, HfConfig, from_hf_config, kept_fields, with_defaults, with_generator
from mlm_tpu.hf.head_configs import classifier_from_config, text_to_text_from_config, with_inputs_from_config
from mlm_tpu.hf.own_block_config import split_own_block
from mlm_tpu.hf.weight_names import GENERATOR_FOLDER, module_names
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.readers.hub_errors import raise_if_outage
from mlm_tpu.readers.model_code import ModelCode

_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_T5_TIED_NAMES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
_BACKBONE_PREFIXES = ("bert", "electra", "roberta", "esm", "model")  # A bare backbone is saved without its prefix.


@dataclass(frozen=True)
class _Repository:
    source: str  # a folder, or a name on the Hub
    key: str  # what the user called it, for errors
    copy: Path | None = None  # a folder to read in its place
    subfolder: str = ""

    def fetch(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        name = posixpath.join(self.subfolder, name)
        folder = self.copy or Path(os.path.expanduser(self.source))
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        try:
            return Path(hf_hub_download(self.source, name))
        except Exception as error:  # The Hub's client has a kind for each way to fail.
            raise_if_outage(error, f"{self.key}: {self.source} is not a folder, and cannot be downloaded")
            if isinstance(error, EntryNotFoundError) and name != "config.json":
                return None
            raise self.error(
                f"is not a folder, and the Hub does not give it ({first_line(error)})\n"
                "Check the name, and the connection."
            ) from None

    def error(self, message: str) -> UserError:
        place = posixpath.join(self.source, self.subfolder) if self.subfolder else self.source
        return UserError(f"{self.key}: {place} {message}")


@dataclass(frozen=True)
class _Tensors:
    repository: _Repository
    files: dict[str, safe_open]  # by the names of their tensors
    is_t5: bool

    def has(self, name: str) -> bool:
        return any(alias in self.files for alias in self._aliases(name))

    def read(self, name: str) -> np.ndarray:
        for alias in self._aliases(name):
            if alias in self.files:
                name_in_file = alias.removeprefix(f"{GENERATOR_FOLDER}/")
                return self.files[alias].get_tensor(name_in_file).astype(np.float32, copy=False)
        raise self.repository.error(
            f"has no weight named {name}.\nUse a model that was saved whole, with the config.json of its class."
        )

    def _aliases(self, name: str) -> list[str]:
        """The names under which a file may have this tensor, in order of preference."""
        if name in ("cls.predictions.bias", "lm_head.bias"):
            return [name.replace(".bias", ".decoder.bias"), name]  # The first is in use, where a file has both.
        if self.is_t5 and name in _T5_TIED_NAMES:
            return [name, *_T5_TIED_NAMES]  # Of tied weights, a file keeps any one.
        legacy_name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("Norm.bias", "Norm.beta")
        if name.partition(".")[0] in _BACKBONE_PREFIXES:
            return [name, legacy_name, name.partition(".")[2], legacy_name.partition(".")[2]]
        return [name, legacy_name]


@dataclass(frozen=True)
class Pretrained:
    """A model's spec, and its tensors, which are read on request. `spec.head` is the head that it was saved with."""

    spec: ModelSpec
    _tensors: _Tensors
    _lm_head_scale: float = 1.0

    @property
    def is_discriminator(self) -> bool:
        """Whether it was saved by `ElectraForPreTraining`."""
        return self.has_tensor("discriminator_predictions.dense.weight")

    def has_tensor(self, name: str) -> bool:
        return self._tensors.has(name)

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = self._tensors.read(name)
        if tensor.shape != shape:
            raise UserError(
                f"{self._tensors.repository.key}: {name} has shape {tensor.shape}, but config.json implies {shape}.\n"
                "Use the config.json that was saved with these weights."
            )
        return tensor * self._lm_head_scale if name == "lm_head.weight" else tensor


def open_pretrained(source: str, key: str = "model.init_from", copy: Path | None = None) -> Pretrained:
    """`key` is what errors call the source. A `copy` is read in its place, and may be deleted once it is open."""
    repository = _Repository(source, key, copy)
    config_json, block = _read_config(repository)
    config = with_defaults(config_json)
    pretrained = _open(repository, config)
    head = _find_head(repository, pretrained, config_json, config)
    if isinstance(head, HeadSpec):
        head = with_inputs_from_config(head, config_json)
    spec = replace(pretrained.spec, head=head, block=block, hf_config=kept_fields(config_json))
    pretrained = replace(pretrained, spec=spec)
    if head == "none" and pretrained.is_discriminator:
        return _with_generator_if_any(pretrained, replace(repository, subfolder=GENERATOR_FOLDER))
    return pretrained


def read_local_config(source: str) -> HfConfig:
    """A model's config.json, from its folder or the Hub's cache. It is empty if this machine has none."""
    from huggingface_hub import try_to_load_from_cache

    try:
        folder = Path(os.path.expanduser(source))
        file = folder / "config.json" if folder.is_dir() else try_to_load_from_cache(source, "config.json")
        return storage.read_json(Path(file)) if isinstance(file, str | Path) else {}
    except (OSError, UserError, ValueError):  # The last is for a path that is no valid name on the Hub.
        return {}


def spec_without_weights(config: HfConfig, *, may_be_tied: bool) -> ModelSpec:
    """Only its weights tell whether a T5 is tied, so it counts as tied if its config and `may_be_tied` allow that."""
    if MODEL_TYPES[config["model_type"]].arch == "t5":
        return from_hf_config(config, tied=config.get("scale_decoder_outputs", False) and may_be_tied)
    return from_hf_config(config, tied=config.get("tie_word_embeddings", True))


def _open(repository: _Repository, config: HfConfig) -> Pretrained:
    arch = MODEL_TYPES[config["model_type"]].arch
    tensors = _Tensors(repository, _open_safetensors(repository), is_t5=arch == "t5")
    if arch == "t5":
        return _open_t5(config, tensors)
    spec = from_hf_config(config, tied=config.get("tie_word_embeddings", True))
    if arch == "esm":
        spec = _with_stored_frequencies(spec, tensors)
    return Pretrained(spec, tensors)


def _find_head(
    repository: _Repository, pretrained: Pretrained, config_json: HfConfig, config: HfConfig
) -> HeadSpec | Literal["pretraining", "none"]:
    if pretrained.spec.traits.has_decoder:
        generation_file = repository.fetch("generation_config.json") if config_json.get("finetuning_task") else None
        generation = storage.read_json(generation_file) if generation_file else {}
        return text_to_text_from_config(config_json, generation) or "pretraining"
    classifier = classifier_from_config(config)
    if classifier:
        return classifier
    # Many a bare backbone still has the config of the model that it was cut from.
    return "pretraining" if pretrained.has_tensor(module_names(pretrained.spec)["output_bias"]) else "none"


def _with_generator_if_any(discriminator: Pretrained, repository: _Repository) -> Pretrained:
    """Without its generator, ELECTRA's discriminator counts as a bare backbone."""
    if not repository.fetch("config.json") or None in _fetch_weight_files(repository):
        return discriminator
    config_json, _ = _read_config(repository)
    files = {f"{GENERATOR_FOLDER}/{name}": file for name, file in _open_safetensors(repository).items()}
    tensors = replace(discriminator._tensors, files=discriminator._tensors.files | files)
    return Pretrained(with_generator(discriminator.spec, with_defaults(config_json)), tensors)


def _open_t5(config: HfConfig, tensors: _Tensors) -> Pretrained:
    """Transformers 5 calls every T5 tied, so the weights must tell.

    Our T5 scales the decoder's output just when it is tied. A model that mixes the two gets a head of its own, with any
    scale folded in.
    """
    is_scaled = config.get("scale_decoder_outputs", False)
    embedding = tensors.read("shared.weight")
    tied = is_scaled and np.array_equal(tensors.read("lm_head.weight"), embedding)
    lm_head_scale = config["d_model"] ** -0.5 if is_scaled else 1.0
    return Pretrained(from_hf_config(config, tied=tied), tensors, lm_head_scale)


def _with_stored_frequencies(spec: ModelSpec, tensors: _Tensors) -> ModelSpec:
    """ESM-2's files have rounded rotary frequencies, and PyTorch uses those."""
    names = [name for name in tensors.files if name.endswith("inv_freq")]
    if not names:
        return spec
    stored = tensors.read(names[0])
    if np.allclose(stored, spec.rope_frequencies(0), rtol=1e-6, atol=0):
        return spec
    return replace(spec, stored_frequencies=tuple(stored.tolist()))


def _read_config(repository: _Repository) -> tuple[HfConfig, ModelCode | None]:
    """config.json, and the user's own block if the model has one."""
    config_file = repository.fetch("config.json")
    if config_file is None:
        raise repository.error("holds no config.json.\nGive a run, or a folder that Transformers has saved.")
    config_json, block = split_own_block(storage.read_json(config_file))
    model_type = config_json.get("model_type")
    if model_type not in MODEL_TYPES:
        raise repository.error(f"is a {model_type} model.\nUse one of: {', '.join(MODEL_TYPES)}.")
    return config_json, block


def _open_safetensors(repository: _Repository) -> dict[str, safe_open]:
    with console.progress_bar(f"Reading {repository.source}"):
        paths = _fetch_weight_files(repository)
    if None in paths:
        raise repository.error(
            f"has no {_WEIGHTS_FILE}, or lacks a part of it.\n"
            "Load the model in Transformers and call save_pretrained, which writes that file."
        )
    try:
        files = [safe_open(path, framework="numpy") for path in paths]
    except SafetensorError as error:
        raise UserError(f"The weights of {repository.source} are damaged ({error}).\nFetch them again.") from None
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118


def _fetch_weight_files(repository: _Repository) -> list[Path | None]:
    """The one file of weights, or its shards. None stands for a file that is missing."""
    single_file = repository.fetch(_WEIGHTS_FILE)
    if single_file:
        return [single_file]
    index_file = repository.fetch(_INDEX_FILE)
    if not index_file:
        return [None]
    shard_names = set(storage.read_json(index_file)["weight_map"].values())
    return [repository.fetch(name) for name in sorted(shard_names)]
