"""Writing a folder that Transformers loads."""

from safetensors.numpy import save_file

from mlm_tpu import storage
from mlm_tpu.config.schema import Config
from mlm_tpu.hf.configs import to_hf_config
from mlm_tpu.hf.weight_names import to_hf
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer

_CARD = """\
---
library_name: transformers
{pipeline}tags: [mlm-tpu, {model_type}]
---

# {model_type}, {parameters:,} parameters

Pretrained with mlm-tpu by {objective}{origin}, for {step:,} steps of {tokens:,} slots.{loss}

```python
from transformers import {loader}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
model = {loader}.from_pretrained("path/to/this/folder")
```
"""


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
    is_t5 = spec.arch == "t5"
    card = _CARD.format(
        pipeline="" if is_t5 else "pipeline_tag: fill-mask\n",
        model_type=spec.model_type,
        parameters=network.parameters,
        objective="span corruption" if is_t5 else "masked language modelling",
        origin=", from an earlier model" if config.model.init_from else "",
        step=step,
        tokens=config.batch.tokens,
        loss="" if validation_loss is None else f"\nIts validation loss is {validation_loss:.4f} nats a target.",
        loader="AutoModelForSeq2SeqLM" if is_t5 else "AutoModelForMaskedLM",
    )
    inputs = ["input_ids", *["token_type_ids"] * (spec.token_types > 1), "attention_mask"]
    with storage.staged(target) as folder:
        save_file(to_hf(network, weights), folder / "model.safetensors", metadata={"format": "pt"})
        storage.write_json(folder / "config.json", to_hf_config(spec, tokenizer, config.model))
        storage.write_text(folder / "README.md", card)
        tokenizer.save(folder, model_max_length=spec.max_length or config.batch.max_length, model_input_names=inputs)
