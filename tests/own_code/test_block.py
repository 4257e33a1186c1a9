"""The user's block as a model: it computes what ours does, and is refused if it cannot train."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, PartitionSpec

from mlm_tpu import UserError
from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.distributed.sharding import weight_sharding
from mlm_tpu.hf.converting import from_hf, to_hf
from mlm_tpu.models import prng
from mlm_tpu.models.block_check import find_leak
from mlm_tpu.models.compute import Compute
from mlm_tpu.models.dropout import Dropout, DropoutRates
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.model_code import ModelCode
from tests.own_code.conftest import BLOCKS

SEGMENT_IDS = np.array([[1] * 9 + [2] * 5 + [0] * 2])
BATCH = {
    "input_ids": np.arange(5, 21)[None],
    "segment_ids": SEGMENT_IDS,
    "positions": np.array([[*range(9), *range(5), 0, 0]]),
}


def spec_of(name, arch="bert", layers=2):
    model = ModelConfig(arch=arch, layers=layers, width=16, heads=2, ffn=32, local_attention=4)
    spec = ModelSpec.from_config(model, vocab_size=50, pad_id=0, max_length=32)
    return replace(spec, block=name and ModelCode.from_config("model.block", f"{BLOCKS}:{name}"))


def states_and_gradients(network):
    def states(weights):
        dropout = Dropout(DropoutRates(0.1, 0.1), prng.key(1))
        hidden = network.model(weights).backbone.encode(BATCH, dropout)
        return jnp.sin(hidden.astype(jnp.float32)).sum(), hidden

    return jax.jit(lambda: jax.grad(states, has_aux=True)(network.initial_weights(prng.key(0))))()


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "layers"), [("modernbert", 5), ("t5", 2)])
def test_a_block_that_rebuilds_ours_has_its_weights_dropout_states_and_gradients(arch, layers):
    compute = Compute(remat="matmuls")
    ours = states_and_gradients(Network(spec_of(None, arch, layers), compute))
    own = states_and_gradients(Network(spec_of("PreNorm", arch, layers), compute))
    jax.tree.map(np.testing.assert_array_equal, own, ours)


def test_a_float32_weight_does_not_undo_mixed_precision():
    network = Network(spec_of("WithAdapter"), Compute(dtype=jnp.bfloat16))
    hidden = jax.eval_shape(lambda weights: network.model(weights).backbone.encode(BATCH, Dropout()), network.shapes)
    assert hidden.dtype == jnp.bfloat16


@pytest.mark.parametrize(("name", "arch"), [("PreNorm", "modernbert"), ("MaskedMean", "bert"), ("MaskedShift", "t5")])
def test_a_block_that_keeps_records_apart_passes_the_check(name, arch):
    assert find_leak(spec_of(name, arch, layers=4), max_length=32) is None


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("UnmaskedAttention", "other records"),
        ("Shift", "other records"),
        ("BatchMean", "other records"),
        ("SeesPadding", "the padding"),
        ("RowPositions", "its place in the row"),
    ],
)
def test_every_kind_of_leak_is_found_although_its_branch_starts_at_zero(name, cause):
    assert cause in find_leak(spec_of(name), max_length=32)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Raises", r"raised TypeError in __call__, line \d+: .*'context'"),
        ("ReturnsPair", r"returned tuple for an input of shape \(5, 32, 16\)"),
        ("KeepsStatistics", "holds norm.mean, which is no nnx.Param"),
        ("HalfPrecision", "a weight scale of type bfloat16"),
        ("PlainList", "keeps a list of modules in an nnx.List"),
        ("Empty", "has no weights"),
        ("position", "is not a Flax NNX module"),
        ("Missing", "does not load"),
    ],
)
def test_a_block_that_cannot_train_is_refused_with_the_cause(name, message):
    with pytest.raises(UserError, match=message):
        find_leak(spec_of(name), max_length=32)


@pytest.mark.parametrize(("arch", "layers"), [("bert", 2), ("modernbert", 5), ("t5", 2)])
def test_an_export_has_every_weight(arch, layers):
    network = Network(spec_of("WithAdapter", arch, layers))
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape.shape, np.float32) for name, shape in network.shapes.items()}
    tensors = to_hf(network, weights)
    assert sum(tensor.size for tensor in tensors.values()) == network.count_parameters()
    assert tensors[f"block.{layers - 1}.adapter.kernel"].shape == (16, 8)
    read_back = from_hf(network, lambda name, shape: tensors[name])
    for name, weight in weights.items():
        rows = slice(50) if network.unpadded_shape(name) != weight.shape else ...
        np.testing.assert_array_equal(read_back[name][rows], weight[rows], name)


def test_fsdp_divides_the_matrices_of_a_block_and_never_its_layers():
    mesh = AbstractMesh((1, 2, 1), ("data", "fsdp", "tensor"))
    shapes = Network(spec_of("WithAdapter")).shapes

    def axes(name):
        return weight_sharding(mesh, f"layers.group.0.{name}", shapes[f"layers.group.0.{name}"].shape).spec

    assert axes("adapter.kernel") == PartitionSpec(None, "fsdp", None)
    assert axes("experts") == PartitionSpec(None, None, "fsdp", None)
    assert axes("adapter.bias") == PartitionSpec(None, None)
    assert axes("alpha") == PartitionSpec(None)
