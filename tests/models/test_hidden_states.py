"""A backbone numbers its layers' states as Transformers does."""

import jax
import numpy as np
import pytest
import torch
import transformers

from mlm_tpu.hf.converting import from_hf
from mlm_tpu.hf.pretrained import open_pretrained
from mlm_tpu.models.compute import Compute
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.network import Network
from tests.support import assert_close

ENCODER = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "pad_token_id": 0}
SETTINGS = {
    "bert": ENCODER | {"num_hidden_layers": 3},
    # One layer before the groups, two groups of two, and one layer after them.
    "modernbert": ENCODER | {"num_hidden_layers": 6, "local_attention": 4, "global_attn_every_n_layers": 2},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 3, "num_heads": 2, "decoder_start_token_id": 0},
}


@pytest.mark.parametrize(("name", "scan"), [("bert", False), ("modernbert", True), ("t5", True)])
@pytest.mark.slow
def test_every_layer_gives_pytorchs_hidden_states(name, scan, tmp_path):
    torch.manual_seed(0)
    loader = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForMaskedLM
    model = loader.from_config(transformers.AutoConfig.for_model(name, vocab_size=20, **SETTINGS[name])).eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    ids = np.arange(3, 15)[None]
    encoder = model.encoder if name == "t5" else model.base_model
    expected = encoder(torch.tensor(ids), output_hidden_states=True).hidden_states

    pretrained = open_pretrained(str(tmp_path))
    network = Network(pretrained.spec, Compute(scan=scan))
    batch = {"input_ids": ids, "segment_ids": np.ones_like(ids), "positions": np.arange(ids.size)[None]}

    @jax.jit
    def hidden_states(weights):
        backbone = network.model(weights).backbone
        return [backbone.encode(batch, Dropout(), layer) for layer in range(network.spec.layers + 1)]

    for ours, theirs in zip(hidden_states(from_hf(network, pretrained.read_tensor)), expected, strict=True):
        assert_close(ours, theirs.detach())
