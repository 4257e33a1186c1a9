"""Writing a folder that Transformers loads."""

from collections.abc import Mapping

from safetensors.numpy import save_file

from mlm_tpu import storage
from mlm_tpu.config.schema import Config
from mlm_tpu.hf.configs import to_hf_config
from mlm_tpu.hf.converting import to_hf
from mlm_tpu.hf.head_configs import generation_config
from mlm_tpu.hf.model_card import model_card
from mlm_tpu.hf.tokenizer_files import write_tokenizer
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer


def write_model(
    target: storage.Location,
    spec: ModelSpec,
    weights: Weights,
    tokenizer: Tokenizer,
    config: Config,
    step: int,
    validation_scores: Mapping[str, float | None],
) -> None:
    network = Network(spec)
    card = model_card(spec, network.count_parameters(), config, step, validation_scores)
    with storage.staged(target) as folder:
        save_file(to_hf(network, weights), folder / "model.safetensors", metadata={"format": "pt"})
        storage.write_json(folder / "config.json", to_hf_config(spec, tokenizer, config.model))
        if isinstance(spec.head, HeadSpec) and spec.head.task == "text_to_text":
            settings = generation_config(spec.head, spec.pad_id, tokenizer.special_token_id("eos_token"))
            storage.write_json(folder / "generation_config.json", settings)
        storage.write_text(folder / "README.md", card)
        write_tokenizer(folder, tokenizer, spec, config)
