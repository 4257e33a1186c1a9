"""Reading a model from the Hub or a folder, without PyTorch."""

import os
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, in which many models are stored)
import numpy as np
from safetensors import SafetensorError, safe_open

from mlm_tpu import console, storage
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.hf.configs import MODEL_TYPES, from_hf_config
from mlm_tpu.hf.weight_names import from_hf
from mlm_tpu.models.network import Network, Weights

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_T5_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


class Pretrained:
    """A model's spec is known once this is made; its weights are read when asked for."""

    def __init__(self, source: str, key: str = "model.init_from") -> None:
        from transformers import AutoConfig

        self.source, self._key = source, key
        config_file = self._fetch("config.json")
        if config_file is None:
            raise UserError(f"{self._key}: {source} holds no config.json.\nFor a run, give its hf/ folder.")
        written = storage.read_json(config_file)
        if written.get("model_type") not in MODEL_TYPES:
            raise UserError(
                f"{self._key}: {source} is a {written.get('model_type')} model.\nUse one of: {', '.join(MODEL_TYPES)}."
            )
        config = AutoConfig.from_pretrained(config_file.parent).to_dict()
        self._files = self._open_weights()

        self._is_t5 = MODEL_TYPES[config["model_type"]][0] == "t5"
        self._head_scale = 1.0
        tied = config.get("tie_word_embeddings", True)
        if self._is_t5:
            # Transformers 5 calls every T5 tied, so the weights must tell. Ours scale the output just when they are
            # tied; a model that mixes the two gets a head of its own, with any scale folded in.
            scaled = config.get("scale_decoder_outputs", False)
            shared = self._read("shared.weight")
            tied = scaled and np.array_equal(self._read("lm_head.weight"), shared)
            self._head_scale = config["d_model"] ** -0.5 if scaled else 1.0
        self.spec = from_hf_config(config, tied=tied)
        if self.spec.arch == "esm" and (name := next((n for n in self._files if n.endswith("inv_freq")), None)):
            stored = self._read(name)
            if not np.allclose(stored, self.spec.frequencies(0), rtol=1e-6, atol=0):
                self.spec = replace(self.spec, stored_frequencies=tuple(stored.tolist()))

    def weights(self) -> Weights:
        def tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
            array = self._read(name)
            if array.shape != shape:
                raise UserError(
                    f"{self._key}: {name} has shape {array.shape}, but config.json implies {shape}.\n"
                    "Use the config.json that was saved with these weights."
                )
            return array * self._head_scale if name == "lm_head.weight" else array

        return from_hf(Network(self.spec), tensor)

    def _read(self, name: str) -> np.ndarray:
        spellings = [name, name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("Norm.bias", "Norm.beta")]
        if name in ("cls.predictions.bias", "lm_head.bias"):
            spellings.insert(0, name.replace(".bias", ".decoder.bias"))  # The one in use, where a file has both.
        if self._is_t5 and name in ("shared.weight", "lm_head.weight"):
            spellings += [*_T5_EMBEDDINGS, "lm_head.weight"]  # Of tied weights, a file keeps any one.
        for spelling in spellings:
            if spelling in self._files:
                return self._files[spelling].get_tensor(spelling).astype(np.float32, copy=False)
        raise UserError(
            f"{self._key}: {self.source} has no weight named {name}.\n"
            "Use a model that was saved with its pretraining head, not from a fine-tuned or a bare one."
        )

    def _open_weights(self) -> dict[str, safe_open]:
        with console.progress_bar(f"Reading {self.source}"):
            paths = [self._fetch(_SINGLE)]
            if paths[0] is None and (index := self._fetch(_INDEX)):
                paths = [self._fetch(name) for name in sorted(set(storage.read_json(index)["weight_map"].values()))]
        if None in paths:
            raise UserError(
                f"{self._key}: {self.source} has no {_SINGLE}, or lacks a part of it.\n"
                "Load the model in Transformers and call save_pretrained, which writes that file."
            )
        try:
            files = [safe_open(path, framework="numpy") for path in paths]
        except SafetensorError as error:
            raise UserError(f"The weights of {self.source} are damaged ({error}).\nFetch them again.") from None
        return {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def _fetch(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        folder = Path(os.path.expanduser(self.source))
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        try:
            return Path(hf_hub_download(self.source, name))
        except Exception as error:  # The Hub's client has a kind for each way to fail.
            if isinstance(error, EntryNotFoundError) and name != "config.json":
                return None
            raise UserError(
                f"{self._key}: {self.source} is not a folder, and the Hub does not give it ({first_line(error)})\n"
                "Check the name, and the connection."
            ) from None
