import math

import numpy as np
import pytest

from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.hf.converting import to_hf
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.training.layer_norms import layer_norms
from tests.support import losses, metrics


@pytest.mark.parametrize(
    ("arch", "stacks"),
    [
        ("modernbert", {"layers": ("model.layers", 8)}),
        ("t5", {"encoder.layers": ("encoder.block", 8), "decoder.layers": ("decoder.block", 2)}),
    ],
)
def test_a_layers_norm_is_that_of_its_tensors_in_the_export(arch, stacks):
    model = ModelConfig(arch=arch, layers=8, decoder_layers=2, width=8, heads=2, ffn=8)
    network = Network(ModelSpec.from_config(model, vocab_size=128, pad_id=0, max_length=8))
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape.shape, np.float32) for name, shape in network.shapes.items()}
    norms = layer_norms(network.spec, weights, gradients={})
    tensors = {name: tensor for name, tensor in to_hf(network, weights).items() if "relative" not in name}
    for ours, (theirs, layers) in stacks.items():
        for layer in range(layers):
            own = [tensor.ravel() for name, tensor in tensors.items() if name.startswith(f"{theirs}.{layer}.")]
            assert norms[f"weight_norm/{ours}.{layer}"] == pytest.approx(np.linalg.norm(np.concatenate(own)), rel=1e-5)


def test_the_logged_norms_add_up_to_the_whole_gradients_and_change_no_loss(finished):
    folder = finished("train.log_layer_norms=true", "train.report_to=none")
    for line in metrics(folder):
        by_layer = [value for name, value in line.items() if name.startswith("grad_norm/")]
        assert math.hypot(*by_layer) == pytest.approx(line["grad_norm"], rel=1e-5)
        assert {"weight_norm/tokens", "weight_norm/layers.1", "grad_norm/layers.0"} <= line.keys()
    assert losses(folder) == pytest.approx(losses(finished()), abs=1e-5)
    assert not (folder / "tensorboard").exists()
