import json
import math
from collections import Counter

import pytest
from tokenizers import Tokenizer

from tests.support import run_command


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "steps"), [("demo", 350), ("demo-t5", 120)])
def test_a_demo_learns_offline_from_a_part_of_its_tokens(preset, steps, command, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    monkeypatch.delenv("XLA_FLAGS")
    assert "model:  " in run_command("train", preset, f"train.steps={steps}", "batch.tokens=1024", cwd=tmp_path).stdout
    folder = tmp_path / "runs" / preset
    records = [json.loads(line) for line in command("inspect", preset, "--records").out.splitlines()]
    tokenizer = Tokenizer.from_file(str(folder / "hf" / "tokenizer.json"))
    counts = Counter(token for e in tokenizer.encode_batch(records, add_special_tokens=False) for token in e.ids)
    entropy = -sum(count / counts.total() * math.log(count / counts.total()) for count in counts.values())
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["unigram_entropy"] == pytest.approx(entropy, abs=0.02)
    assert summary["validation_loss"] < entropy - 1
