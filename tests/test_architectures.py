import ast

import jax
import numpy as np
import pytest
import torch
import transformers

from mlm_tpu.architectures import ARCHITECTURES
from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.hf.configs import MODEL_TYPES, to_hf_config
from mlm_tpu.hf.converting import to_hf
from mlm_tpu.models import prng
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import ModelSpec
from tests.support import ROOT


def test_only_the_traits_table_hf_and_config_name_an_architecture():
    package = ROOT / "mlm_tpu"
    naming = set()
    for file in package.rglob("*.py"):
        constants = (node.value for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Constant))
        if any(constant in MODEL_TYPES for constant in constants):
            naming.add(file.relative_to(package).parts[0])
    assert naming == {"architectures.py", "config", "hf"}


def initial_tensors(arch, tokenizer, **settings):
    """Our initial weights under Transformers' names, and the config of the same model there."""
    model = ModelConfig(arch=arch, layers=3, width=256, heads=8, ffn=512, **settings)
    spec = ModelSpec.from_config(model, tokenizer.size, tokenizer.special_token_id("pad_token"), 64)
    network = Network(spec)
    tensors = to_hf(network, jax.jit(network.initial_weights)(prng.key(0)))
    return tensors, transformers.AutoConfig.for_model(**to_hf_config(spec, tokenizer, model))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_weight_starts_at_the_scale_that_transformers_gives_it(arch, tokenizers):
    ours, config = initial_tensors(arch, tokenizers[arch])
    config.initializer_cutoff_factor = 9.0  # ModernBERT's, which would cut the tails that we keep.
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForMaskedLM
    theirs = dict(auto.from_config(config).named_parameters(remove_duplicate=False))
    if arch == "modernbert":  # Transformers draws a tied table twice, the second time as an output layer.
        theirs["model.embeddings.tok_embeddings.weight"] = torch.tensor(config.initializer_range)

    compared = [name for name in ours if name in theirs and "contact_head" not in name]
    assert len(compared) > 20
    for name in compared:
        expected = theirs[name].square().mean().sqrt().item()
        assert np.sqrt(np.square(ours[name]).mean()) == pytest.approx(expected, rel=0.2), name


@pytest.mark.slow
def test_an_untied_t5_starts_with_logits_of_unit_scale(tokenizers):
    tensors, _ = initial_tensors("t5", tokenizers["t5"], tie_word_embeddings=False)
    unit_states = np.random.default_rng(0).normal(size=(100, 256))
    assert (unit_states @ tensors["lm_head.weight"].T).std() == pytest.approx(1, rel=0.05)
