"""The stage that reads the weights of `model.init_from`."""

from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.hf.converting import from_hf
from mlm_tpu.hf.pretrained import open_pretrained
from mlm_tpu.hf.resizing import resize_vocab
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer


def load_initial_weights(settings: ModelConfig, spec: ModelSpec, tokenizer: Tokenizer) -> Weights:
    """In this host's memory, and for the run's tokenizer."""
    assert settings.init_from
    pretrained = open_pretrained(settings.init_from)
    weights = from_hf(Network(pretrained.spec), pretrained.read_tensor)
    if not settings.resize_vocab:
        return weights
    its_tokenizer = load_tokenizer(settings.init_from, "model.init_from")
    return resize_vocab(weights, pretrained.spec, spec, its_tokenizer, tokenizer)
