"""Small models with random weights."""

from dataclasses import replace

import numpy as np

from mlm_tpu import load_config
from mlm_tpu.commands.export_record import public_scores
from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.hf.export_options import ExportOptions
from mlm_tpu.hf.exporting import write_model
from mlm_tpu.hf.training_record import SplitScores, TrainingRecord
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import ModelSpec

T5_V1_1 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
OURS = {
    "bert": {"arch": "bert"},
    "bert untied": {"arch": "bert", "tie_word_embeddings": False},
    "roberta": {"arch": "roberta"},
    "modernbert": {"arch": "modernbert", "layers": 8, "local_attention": 8},
    "modernbert short": {"arch": "modernbert", "local_attention": 7, "tie_word_embeddings": False},
    "megatron-bert": {"arch": "megatron-bert"},
    "esm": {"arch": "esm"},
    "t5 1.0": {"arch": "t5"},
    "t5 1.1": {"arch": "t5", "decoder_layers": 3, "heads": 3, "head_dim": 8, **T5_V1_1},
}


def random_model(name, tokenizers, **spec_changes):
    config = ModelConfig(**{"layers": 2, "width": 32, "heads": 2, "ffn": 48} | OURS[name])
    tokenizer, rng = tokenizers[config.arch], np.random.default_rng(0)
    pad_id, mask_id = map(tokenizer.special_token_id, ["pad_token", "mask_token"])
    network = Network(replace(ModelSpec.from_config(config, tokenizer.size, pad_id, 64, mask_id), **spec_changes))
    # Far from the usual start, where zero biases, unit norms and flat attention would hide a mistake.
    weights = {
        key: rng.normal(key.endswith("scale"), 0.2, shape.shape).astype(np.float32)
        for key, shape in network.shapes.items()
    }
    return network, weights, tokenizer


def export(folder, spec, weights, tokenizer, validation_scores=None, **options):
    config = load_config("demo")
    if spec.head != "pretraining":  # Fine-tuning never trains its tokenizer.
        config = config.replace({"tokenizer.source": "given"})
    splits = [SplitScores("validation", public_scores(validation_scores))] if validation_scores else []
    write_model(folder, spec, weights, tokenizer, config, TrainingRecord(0, 0, splits), ExportOptions(**options))
    return folder
