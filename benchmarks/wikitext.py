"""Train a BERT and a T5 on WikiText-2, and let PyTorch score their exports."""

import tempfile
from typing import Any

import torch
import transformers

import mlm_tpu
from benchmarks.corpora import BERT_TOKENIZER, T5_TOKENIZER, wikitext
from mlm_tpu.commands.plan import plan
from mlm_tpu.config.schema import Config

SMALL = ["model.layers=2", "model.width=128", "model.heads=2", "model.ffn=512", "model.dropout=0", "batch.tokens=4096"]
RUNS = {
    "bert-base": [f"tokenizer.source={BERT_TOKENIZER}", "optimizer.lr=1e-3", "optimizer.warmup_steps=20"],
    "t5-v1_1-small": [f"tokenizer.source={T5_TOKENIZER}", "optimizer.warmup_steps=100"],
}
STEPS = 250


@torch.no_grad()
def pytorch_loss(config: Config, folder: str) -> float:
    is_t5 = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    model = (transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForMaskedLM).from_pretrained(folder)
    total = targets = 0.0
    for batch in mlm_tpu.batches(config, split="validation", format="hf"):
        count = (batch["labels"] != -100).sum()
        total += count * model(**{name: torch.from_numpy(array) for name, array in batch.items()}).loss.item()
        targets += count
    return total / targets


def measure(preset: str, folder: str) -> dict[str, Any]:
    overrides = [*SMALL, *RUNS[preset], f"data.train={wikitext()}", f"output_dir={folder}", f"train.steps={STEPS}"]
    large = plan(mlm_tpu.load_config(preset, [*overrides, "batch.tokens=65536", "launch.tpu=null"]))
    config = mlm_tpu.load_config(preset, overrides)
    summary = mlm_tpu.train(config)
    shown = "fill", "buckets", "train_programs", "unigram_entropy", "validation_loss"
    results = {key: summary[key] for key in shown}
    return results | {"pytorch_loss": pytorch_loss(config, f"{folder}/hf"), "fill_at_65536": large["fill"]}


if __name__ == "__main__":
    for preset in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            print(preset, measure(preset, folder), flush=True)
