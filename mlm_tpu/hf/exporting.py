"""Writing a folder that Transformers loads."""

from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from mlm_tpu import storage
from mlm_tpu.config.schema import Config
from mlm_tpu.hf.configs import to_hf_config
from mlm_tpu.hf.converting import to_hf
from mlm_tpu.hf.export_options import DEFAULT_OPTIONS, Dtype, ExportOptions
from mlm_tpu.hf.head_configs import generation_config
from mlm_tpu.hf.model_card import model_card
from mlm_tpu.hf.private_fields import without_private_fields
from mlm_tpu.hf.sentence_modules import write_sentence_modules
from mlm_tpu.hf.tokenizer_files import write_tokenizer
from mlm_tpu.hf.training_record import TrainingRecord
from mlm_tpu.hf.weight_names import GENERATOR_FOLDER
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer

_FLOAT32_BYTES = 4

_Tensors = dict[str, np.ndarray]


def write_model(
    target: storage.Location,
    spec: ModelSpec,
    weights: Weights,
    tokenizer: Tokenizer,
    config: Config,
    record: TrainingRecord,
    options: ExportOptions = DEFAULT_OPTIONS,
) -> None:
    spec = replace(spec, hf_config=without_private_fields(spec.hf_config))
    tensors = to_hf(Network(spec), weights)
    if options.dtype == "bfloat16":
        tensors = _in_bfloat16(tensors)
    prefix = f"{GENERATOR_FOLDER}/"
    generator_tensors = {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
    own_tensors = {name: tensors[name] for name in tensors if not name.startswith(prefix)}

    with storage.staged(target) as folder:
        _write_files(folder, spec, own_tensors, tokenizer, config, options.dtype)
        storage.write_text(folder / "README.md", model_card(spec, tokenizer, config, record, options))
        if options.pooling:
            write_sentence_modules(folder, spec, tokenizer, options.pooling)

        generator = spec.generator_model
        if generator:
            generator_folder = folder / GENERATOR_FOLDER
            generator_folder.mkdir()
            _write_files(generator_folder, generator, generator_tensors, tokenizer, config, options.dtype)
            generator_options = replace(options, pooling=None)
            card = model_card(generator, tokenizer, config, record.of_generator(), generator_options, GENERATOR_FOLDER)
            storage.write_text(generator_folder / "README.md", card)


def export_bytes(spec: ModelSpec) -> int:
    """The size of an export's weights, in float32."""
    generator_bytes = export_bytes(spec.generator_model) if spec.generator_model else 0
    return Network(spec).count_parameters() * _FLOAT32_BYTES + generator_bytes


def _in_bfloat16(tensors: _Tensors) -> _Tensors:
    """Rounded to nearest. Rotary frequencies stay as they are, since a position multiplies their error."""
    return {
        name: tensor if name.endswith(".inv_freq") else tensor.astype(ml_dtypes.bfloat16)
        for name, tensor in tensors.items()
    }


def _write_files(
    folder: Path, spec: ModelSpec, tensors: _Tensors, tokenizer: Tokenizer, config: Config, dtype: Dtype
) -> None:
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config_json = to_hf_config(spec, tokenizer, config.model)
    if dtype != "float32":
        config_json["dtype"] = dtype
    storage.write_json(folder / "config.json", config_json)
    if isinstance(spec.head, HeadSpec) and spec.head.task == "text_to_text":
        settings = generation_config(spec.head, spec.pad_id, tokenizer.special_token_id("eos_token"))
        storage.write_json(folder / "generation_config.json", settings)
    write_tokenizer(folder, tokenizer, spec, config)
