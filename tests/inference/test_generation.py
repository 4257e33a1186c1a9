"""Generation gives the tokens of Transformers' `generate`, in few programs and bounded memory."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
import transformers

from mlm_tpu.config.schema import MeshConfig
from mlm_tpu.console import ProgressBar
from mlm_tpu.distributed.mesh import Placement, create_mesh
from mlm_tpu.hf.converting import from_hf
from mlm_tpu.hf.pretrained import open_pretrained
from mlm_tpu.inference import generation
from mlm_tpu.inference.generation import Generator
from mlm_tpu.models.network import VOCAB_WEIGHTS, Network
from tests.hf.models import T5_V1_1

EOS = 1
VOCAB_SIZE = 150
MAX_NEW_TOKENS = 12
SETTINGS = {
    "1.0": {"num_heads": 2},
    "1.1": {"num_heads": 3, "num_decoder_layers": 3, **T5_V1_1},
}


def random_inputs(lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(2, VOCAB_SIZE, length).tolist() for length in lengths]


INPUTS = random_inputs([1, 64, *range(40, 2, -1)])


def placement_as(platform):
    """One CPU device, for which the programs are made as for `platform`."""
    placement = Placement(create_mesh(jax.devices()[:1], MeshConfig()))
    placement.platform = platform
    return placement


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    @cache
    def t5(version):
        sizes = {"vocab_size": VOCAB_SIZE, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
        config = transformers.T5Config(decoder_start_token_id=0, **sizes, **SETTINGS[version])
        torch.manual_seed(0)
        model = transformers.T5ForConditionalGeneration(config).eval()
        for parameter in model.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
        model.lm_head.weight.data[EOS] *= 3
        folder = tmp_path_factory.mktemp("t5")
        model.save_pretrained(folder)

        pretrained = open_pretrained(str(folder))
        weights = from_hf(Network(pretrained.spec), pretrained.read_tensor)
        for name in weights.keys() & set(VOCAB_WEIGHTS):  # These padding rows would win.
            weights[name][VOCAB_SIZE:] = np.random.default_rng(0).normal(0, 10, weights[name][VOCAB_SIZE:].shape)
        return SimpleNamespace(pytorch=model, spec=pretrained.spec, weights=weights)

    return t5


@cache
def pytorchs_tokens(model, num_beams):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in INPUTS], batch_first=True)
    # Transformers' own cache fails on a decoder that is deeper than its encoder.
    rows = model.generate(
        ids, attention_mask=ids > 0, num_beams=num_beams, max_new_tokens=MAX_NEW_TOKENS, use_cache=False
    )
    return [row[: row.index(EOS) + 1] if EOS in row else row for row in rows[:, 1:].tolist()]


def generate(generator, weights, inputs, num_beams, bar=None):
    return generator.generate(weights, inputs, eos_id=EOS, max_new_tokens=MAX_NEW_TOKENS, num_beams=num_beams, bar=bar)


@pytest.mark.parametrize(
    ("version", "num_beams", "platform"),
    [("1.0", 1, "tpu"), ("1.0", 4, "cpu"), ("1.1", 1, "cpu"), ("1.1", 3, "tpu")],
)
def test_the_tokens_are_pytorchs(t5, version, num_beams, platform):
    model = t5(version)
    expected = pytorchs_tokens(model.pytorch, num_beams)
    assert len({len(tokens) for tokens in expected}) > 3
    assert {tokens[-1] == EOS for tokens in expected} == {True, False}
    assert num_beams == 1 or expected != pytorchs_tokens(model.pytorch, 1)
    assert generate(Generator(model.spec, placement_as(platform)), model.weights, INPUTS, num_beams) == expected


def test_neither_tokens_nor_programs_depend_on_an_inputs_batch(t5, monkeypatch, caplog):
    monkeypatch.setattr(generation, "_MAX_ROWS_PER_DEVICE", 4)
    model = t5("1.0")
    generator = Generator(model.spec, placement_as("cpu"))
    expected = pytorchs_tokens(model.pytorch, 4)
    bar = ProgressBar("Generating", None, 0)
    with jax.log_compiles():
        outputs = generate(generator, model.weights, [*INPUTS, *random_inputs([65, 90, 100, 110, 128])], 4, bar)
        assert outputs[: len(INPUTS)] == expected
        assert bar.done == len(outputs)
        assert generate(generator, model.weights, INPUTS[::-3], 4) == expected[::-3]
        other_weights = {name: -array for name, array in model.weights.items()}
        assert generate(generator, other_weights, INPUTS[:3], 4) != expected[:3]
    assert sum(message.startswith("Compiling jit(") for message in caplog.messages) == 2  # lengths 64 and 128


def test_padded_lengths_are_few_and_close():
    padded = {length: generation._padded_length(length) for length in range(1, 1025)}
    assert sorted(set(padded.values())) == [64, 128, 192, 256, 384, 512, 768, 1024]
    assert all(length <= padded[length] <= max(1.5 * length, 128) for length in padded)


def trace_first_batch(model, platform, inputs, max_new_tokens, beams):
    generator = Generator(model.spec, placement_as(platform))
    indices, shape = next(generator._plan_batches(inputs, max_new_tokens, beams))
    batch = generator._make_batch([inputs[index] for index in indices], shape)
    return generator._search.trace(model.weights, batch, eos_id=EOS, max_new_tokens=max_new_tokens, beams=beams)


@pytest.mark.parametrize(("length", "max_new_tokens", "beams"), [(1000, 8, 1), (10, 256, 48)])
@pytest.mark.slow
def test_long_inputs_and_many_beams_stay_within_the_memory_budget(t5, length, max_new_tokens, beams):
    traced = trace_first_batch(t5("1.1"), "cpu", random_inputs([length] * 64), max_new_tokens, beams)
    used = traced.lower().compile().memory_analysis().temp_size_in_bytes
    assert 2**30 / 4 < used < 2**30


def test_a_tpus_program_lowers_and_does_not_grow_with_depth(t5):
    def count_matmuls(layers):
        spec = replace(t5("1.1").spec, layers=layers, decoder_layers=layers)
        model = SimpleNamespace(spec=spec, weights=Network(spec).shapes)
        lowered = trace_first_batch(model, "tpu", INPUTS, MAX_NEW_TOKENS, 4).lower(lowering_platforms=("tpu",))
        return lowered.as_text().count("dot_general")

    assert count_matmuls(2) == count_matmuls(24) > 0


def test_no_inputs_give_no_outputs(t5):
    model = t5("1.0")
    generator = Generator(model.spec, placement_as("cpu"))
    assert generate(generator, model.weights, [], 1) == []
