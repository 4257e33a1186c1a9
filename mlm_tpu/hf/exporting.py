"""Writing a folder that Transformers loads."""

from safetensors.numpy import save_file

from mlm_tpu import storage
from mlm_tpu.config.schema import Config
from mlm_tpu.hf.configs import to_hf_config
from mlm_tpu.hf.converting import to_hf
from mlm_tpu.hf.tokenizer_files import write_tokenizer
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer

_CARD = """\
---
library_name: transformers
{pipeline}tags: [mlm-tpu, {model_type}]
---

# {model_type}, {parameters:,} parameters

Pretrained with mlm-tpu by {objective}{origin}, for {step:,} steps of {tokens:,} tokens with padding.{loss}

```python
from transformers import {loader}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
model = {loader}.from_pretrained("path/to/this/folder")
```
"""
_CARD_FIELDS = {
    "masked_lm": {
        "pipeline": "pipeline_tag: fill-mask\n",
        "objective": "masked language modelling",
        "loader": "AutoModelForMaskedLM",
    },
    "span_corruption": {"pipeline": "", "objective": "span corruption", "loader": "AutoModelForSeq2SeqLM"},
}


def write_model(
    target: storage.Location,
    spec: ModelSpec,
    weights: Weights,
    tokenizer: Tokenizer,
    config: Config,
    step: int,
    validation_loss: float | None,
) -> None:
    network = Network(spec)
    with storage.staged(target) as folder:
        save_file(to_hf(network, weights), folder / "model.safetensors", metadata={"format": "pt"})
        storage.write_json(folder / "config.json", to_hf_config(spec, tokenizer, config.model))
        storage.write_text(folder / "README.md", _model_card(network, config, step, validation_loss))
        write_tokenizer(folder, tokenizer, spec, config)


def _model_card(network: Network, config: Config, step: int, validation_loss: float | None) -> str:
    return _CARD.format(
        model_type=network.spec.model_type,
        parameters=network.count_parameters(),
        origin=", from an earlier model" if config.model.init_from else "",
        step=step,
        tokens=config.batch.tokens,
        loss="" if validation_loss is None else f"\nIts validation loss is {validation_loss:.4f} nats per target.",
        **_CARD_FIELDS[network.spec.traits.task],
    )
