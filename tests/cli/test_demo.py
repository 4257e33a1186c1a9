import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import mlm_tpu
from tests.hf import pytorch
from tests.support import run_command

pytestmark = pytest.mark.slow


@pytest.fixture
def train_demo(command, tmp_path, monkeypatch, xla_optimizations):
    """Trains a demo offline, checks that it beats the unigram entropy by a nat, and returns its folder."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)

    def train_demo(preset):
        assert "model:  " in run_command("train", preset).stdout
        folder = tmp_path / "runs" / preset
        records = [json.loads(line) for line in command("inspect", preset, "--records").out.splitlines()]
        entropy = unigram_entropy(records, Tokenizer.from_file(str(folder / "hf" / "tokenizer.json")))
        summary = json.loads((folder / "summary.json").read_text())
        assert summary["unigram_entropy"] == pytest.approx(entropy, abs=0.02)
        assert summary["validation_loss"] < entropy - 1
        return folder

    return train_demo


def unigram_entropy(records, tokenizer):
    encodings = tokenizer.encode_batch(records, add_special_tokens=False)
    counts = Counter(token for encoding in encodings for token in encoding.ids)
    return -sum(count / counts.total() * math.log(count / counts.total()) for count in counts.values())


@torch.no_grad()
def mean_loss(model, batches):
    losses = [model(**{name: torch.from_numpy(array) for name, array in batch.items()}).loss for batch in batches]
    return np.average(losses, weights=[(batch["labels"] != -100).sum() for batch in batches])


def with_inputs_swapped(batch):
    """Each example gets the input of the next in order of length, which has about as many sentinels."""
    by_length = np.argsort(batch["attention_mask"].sum(axis=1), kind="stable")
    inputs = {name: batch[name][np.roll(by_length, -1)] for name in ("input_ids", "attention_mask")}
    return inputs | {"labels": batch["labels"][by_length]}


def test_the_masked_lm_demo_learns_offline(train_demo):
    assert (train_demo("demo") / "report.html").exists()


def test_the_t5_demo_learns_offline_and_needs_its_inputs(train_demo):
    """Sentinels are predictable, so a decoder that ignored its encoder would beat the entropy too."""
    model = pytorch.load(train_demo("demo-t5") / "hf")
    batches = list(mlm_tpu.batches(mlm_tpu.load_config("demo-t5"), "validation", "hf"))
    own_loss = mean_loss(model, batches)
    swapped_loss = mean_loss(model, [with_inputs_swapped(batch) for batch in batches])
    assert swapped_loss > own_loss + 0.4
