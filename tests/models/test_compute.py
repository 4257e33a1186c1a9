"""How a model is run changes neither its loss nor its gradients."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mlm_tpu import UserError
from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.models import prng
from mlm_tpu.models.attention import AttentionMask, attend
from mlm_tpu.models.compute import Compute
from mlm_tpu.models.costs import train_flops
from mlm_tpu.models.dropout import Dropout, DropoutRates
from mlm_tpu.models.kernels.splash import Splash
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.training.compute_choices import describe_attention, require_kernel_lengths
from mlm_tpu.training.step import make_gradient_fn
from tests.support import assert_close, loader_of, sentences


@pytest.mark.parametrize(
    ("length", "window"),
    [
        pytest.param(128, None, id="one tile"),
        pytest.param(384, None, id="one block", marks=pytest.mark.slow),
        pytest.param(512, 64, id="local, two blocks", marks=pytest.mark.slow),
        pytest.param(1024, None, id="global, two blocks", marks=pytest.mark.slow),
        pytest.param(768, 64, id="local, with a separate backward pass for the queries", marks=pytest.mark.slow),
        pytest.param(1152, None, id="global, with a separate backward pass for the queries", marks=pytest.mark.slow),
    ],
)
def test_the_splash_kernel_gives_xlas_result_and_gradients(length, window):
    ours = attention_and_gradients(length, window, Splash(interpret=True))
    for array, expected in zip(ours, attention_and_gradients(length, window, None), strict=True):
        assert_close(array, expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("splash", [None, Splash(interpret=True)], ids=["XLA", "splash"])
def test_attention_in_bfloat16_is_close_to_float32(splash):
    ours = attention_and_gradients(256, None, splash, jnp.bfloat16)
    for array, expected in zip(ours, attention_and_gradients(256, None, None), strict=True):
        assert array.dtype == jnp.bfloat16
        assert_close(array.astype(np.float32), expected, 0.03)


def attention_and_gradients(length, window, splash, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    rows = head_count = 2 if length <= 512 else 1  # The interpreted kernel is slow.
    *heads, cotangent = rng.normal(0, 0.5, (4, rows, head_count, length, 64)).astype(dtype)
    segments = np.sort(rng.integers(1, 4, (rows, length), np.int32)) * (np.arange(length) < length - 9)

    @jax.jit
    def run(heads, cotangent):
        mask = AttentionMask(segments, segments, window)
        result, backward = jax.vjp(lambda *heads: attend(*heads, mask, Dropout(), splash), *heads)
        return result, *backward(cotangent)

    return run(heads, cotangent)


@pytest.mark.parametrize("arch", ["modernbert", "t5"])
@pytest.mark.slow
def test_remat_and_unrolling_change_no_gradient_even_with_dropout(arch, tokenizers):
    config = ModelConfig(
        arch=arch, layers=2 + 3 * (arch != "t5"), width=16, heads=2, ffn=16, global_attn_every_n_layers=2
    )
    spec = ModelSpec.from_config(config, tokenizers[arch].size, 0, 64)
    batch = {name: array[None] for name, array in loader_of(sentences(5), tokenizers[arch]).batch(0).items()}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.3, s.shape).astype(np.float32) for name, s in Network(spec).shapes.items()}
    plain, *others = (
        jax.jit(make_gradient_fn(Network(spec, compute), DropoutRates(0.1, 0.1)))(weights, batch, prng.key(0))
        for compute in (Compute(), Compute(remat="matmuls"), Compute(remat="full", scan=False))
    )
    for other in others:
        jax.tree.map(lambda ours, expected: assert_close(ours, expected, 1e-5, scale=1), other, plain)


def lowered(spec, compute, length=128, targets=32):
    network = Network(spec, compute)
    inputs = ("input_ids", "segment_ids", "positions")
    outputs = ("target_positions", "target_segment_ids", "labels")
    batch = {name: np.zeros((1, 1, length), np.int32) for name in inputs}
    batch |= {
        name: np.zeros((1, 1, targets), np.int32) for name in (*outputs, "decoder_input_ids", "decoder_segment_ids")
    }
    return jax.jit(make_gradient_fn(network)).lower(network.shapes, batch, prng.key(0))


@pytest.mark.parametrize("arch", ["bert", "t5"])
def test_our_flops_are_those_that_xla_counts(arch):
    spec = ModelSpec.from_config(ModelConfig(arch=arch, layers=2, width=512, heads=4, ffn=1024), 2048, 0, 128)
    counted = lowered(spec, Compute(scan=False)).cost_analysis()["flops"]
    assert 0.97 < train_flops(spec, 128, 32) / counted <= 1  # XLA also counts what is not a matmul.


@pytest.mark.parametrize(("arch", "task"), [("bert", "tagging"), ("modernbert", "classification")])
@pytest.mark.slow
def test_the_flops_under_a_classifier_are_those_that_xla_counts(arch, task):
    spec = ModelSpec.from_config(ModelConfig(arch=arch, layers=1, width=512, heads=4, ffn=1024), 2048, 0, 128)
    spec = replace(spec, head=HeadSpec(task, tuple(map(str, range(200)))), pooling="mean")
    counted = lowered(spec, Compute(scan=False), targets=128).cost_analysis()["flops"]
    assert 0.97 < train_flops(spec, 128, 128) / counted <= 1


def test_under_scan_the_program_does_not_grow_with_depth():
    spec = ModelSpec.from_config(ModelConfig(layers=2, width=16, heads=2, ffn=16), 100, 0, 128)
    shallow, deep = (lowered(replace(spec, layers=n), Compute()).as_text().count("dot_general") for n in (2, 48))
    assert shallow == deep


@pytest.mark.parametrize(
    ("platform", "settings", "expected"),
    [
        ("tpu", {}, "splash kernel at length 256, 512, else XLA"),
        (
            "tpu",
            {"dropout": 0.1},
            "XLA, since the splash kernel has no dropout. With model.attention_dropout=0 it is used.",
        ),
        ("tpu", {"dropout": 0.1, "attention_dropout": 0}, "splash kernel at length 256, 512, else XLA"),
        ("tpu", {"attention": "xla"}, "XLA"),
        ("gpu", {}, "XLA"),
        ("cpu", {"attention": "splash"}, "splash kernel at length 128, 256, 512"),
    ],
)
def test_the_kernel_is_chosen_by_platform_and_shape(platform, settings, expected):
    placement = SimpleNamespace(platform=platform, per_device=None)
    assert describe_attention(ModelConfig(**settings), placement, [128, 256, 512]) == expected


def test_a_forced_kernel_drops_nothing_in_silence():
    placement = SimpleNamespace(platform="tpu", per_device=None)
    with pytest.raises(UserError, match=r"(?s)has no dropout.*attention_dropout=0"):
        describe_attention(ModelConfig(attention="splash", dropout=0.1), placement, [512])
    with pytest.raises(UserError, match="a bucket has 96"):
        require_kernel_lengths("splash", [96, 128])
