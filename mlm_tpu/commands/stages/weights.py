"""The stage that reads the weights of `model.init_from`."""

from mlm_tpu.commands.stages.inputs import RunInputs
from mlm_tpu.hf.converting import from_hf
from mlm_tpu.hf.pretrained import open_pretrained
from mlm_tpu.hf.resizing import resize_vocab
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.loading import load_tokenizer


def load_initial_weights(inputs: RunInputs, spec: ModelSpec) -> Weights:
    """The weights in this host's memory, for the run's tokenizer."""
    settings = inputs.config.model
    assert settings.init_from
    # A run that stopped before its first checkpoint needs the model again.
    pretrained = inputs.pretrained or open_pretrained(settings.init_from)
    weights = from_hf(Network(pretrained.spec), pretrained.read_tensor)
    if not settings.resize_vocab:
        return weights
    its_tokenizer = load_tokenizer(settings.init_from, "model.init_from")
    return resize_vocab(weights, pretrained.spec, spec, its_tokenizer, inputs.tokenizer)
