"""An export in bfloat16."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import mlm_tpu
from mlm_tpu.hf.converting import from_hf
from mlm_tpu.hf.pretrained import open_pretrained
from tests.hf.models import export, random_model
from tests.support import sentences


@pytest.mark.parametrize("name", ["esm", "modernbert", "t5 1.0"])
def test_weights_round_as_in_pytorch_and_both_sides_read_them(name, tokenizers, tmp_path):
    network, weights, tokenizer = random_model(name, tokenizers, layers=1)
    full = load_file(export(tmp_path / "full", network.spec, weights, tokenizer) / "model.safetensors")
    folder = export(tmp_path / "half", network.spec, weights, tokenizer, dtype="bfloat16")
    expected = {key: tensor if "inv_freq" in key else tensor.bfloat16() for key, tensor in full.items()}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, rtol=0, atol=0)

    assert transformers.AutoConfig.from_pretrained(folder).dtype == torch.bfloat16
    model = transformers.AutoModel.from_pretrained(folder)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert {buffer.dtype for key, buffer in model.named_buffers() if "inv_freq" in key} <= {torch.float32}

    loaded = open_pretrained(str(folder))
    assert loaded.spec == network.spec
    for key, values in from_hf(network, loaded.read_tensor).items():
        rows = network.unpadded_shape(key)[0]
        np.testing.assert_array_equal(values[:rows], torch.tensor(weights[key][:rows]).bfloat16().float())

    again = export(tmp_path / "again", loaded.spec, weights, tokenizer)
    assert transformers.AutoModel.from_pretrained(again).dtype == torch.float32


def test_load_model_gives_nearly_the_runs_embeddings(finished, command, tmp_path):
    command("export", finished(), tmp_path / "hf", "--dtype", "bfloat16")
    full, half = (mlm_tpu.load_model(model).embed(sentences(1)) for model in (finished(), tmp_path / "hf"))
    assert 0 < abs(half - full).max() < 0.02 * abs(full).max()
