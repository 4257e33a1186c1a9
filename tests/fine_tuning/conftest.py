from functools import cache

import jax
import numpy as np
import pytest

import mlm_tpu
from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.models import prng
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import ModelSpec
from tests.fine_tuning import labelled
from tests.hf.models import export


@pytest.fixture(scope="session")
def untrained(tokenizers, tmp_path_factory):
    """The folder of an architecture's model with its initial weights."""

    @cache
    def untrained(arch):
        tokenizer = tokenizers[arch]
        ids = [tokenizer.special_token_id(key) for key in ("pad_token", "mask_token")]
        gated = {"feed_forward_proj": "gated-gelu"} if arch == "t5" else {}
        settings = ModelConfig(arch=arch, layers=1, width=32, heads=2, ffn=64, **gated)
        spec = ModelSpec.from_config(settings, tokenizer.size, ids[0], 64, ids[1])
        weights = jax.tree.map(np.asarray, jax.jit(Network(spec).initial_weights)(prng.key(0)))
        return export(tmp_path_factory.mktemp("untrained") / arch, spec, weights, tokenizer)

    return untrained


@pytest.fixture(scope="session")
def model_and_data(untrained, tmp_path_factory):
    """The first arguments of `labelled.arguments`, for a case."""

    @cache
    def model_and_data(case):
        data = tmp_path_factory.mktemp("labelled")
        labelled.write_rows(data / "train.jsonl", labelled.rows(case, 400, seed=0))
        labelled.write_rows(data / "validation.jsonl", labelled.rows(case, 40, seed=1))
        return case, untrained(labelled.CASES[case][1]), data

    return model_and_data


@pytest.fixture(scope="session")
def fine_tuned(model_and_data, tmp_path_factory):
    """The folder of a run, which is trained once. Tests must not change it."""

    @cache
    def fine_tuned(case):
        folder = tmp_path_factory.mktemp("fine_tuned")
        mlm_tpu.train(labelled.config(*model_and_data(case), folder))
        return folder

    return fine_tuned
