"""Transformers 5 in PyTorch, with length-grouped dynamic padding."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from benchmarks.sides.work import Work, collator, serve

GROUP = 48  # batches that are sorted by length together; the Trainer's own number is 50


def grouped_batches(records: list[np.ndarray], tokens: int, rng: np.random.Generator) -> list[list[np.ndarray]]:
    """One group, longest first. Batches have as many real tokens as ours on average, so updates cost both alike."""
    rows = round(tokens / np.mean([len(record) for record in records]))
    group = sorted((records[index] for index in rng.choice(len(records), GROUP * rows)), key=len, reverse=True)
    return [group[start : start + rows] for start in range(0, len(group), rows)]


def trainer(work: Work, rate: Callable[[int], float] = lambda step: 1e-4) -> tuple[Any, Callable[..., int]]:
    """A model, and a function that takes one step on some records and returns their real tokens."""
    tokenizer, device = work.tokenizer(), torch.accelerator.current_accelerator(True) or torch.device("cpu")
    kind = AutoModelForSeq2SeqLM if work.arch == "t5" else AutoModelForMaskedLM
    model = kind.from_config(work.transformers_config(len(tokenizer))).to(device).train()
    optimizer, collate = torch.optim.AdamW(model.parameters(), 1.0, fused=True), collator(work, tokenizer)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)

    def step(records: list[np.ndarray]) -> int:
        batch = collate(records)
        with torch.autocast(device.type, torch.bfloat16, enabled=work.precision == "bfloat16"):
            loss = model(**{name: torch.as_tensor(array, device=device) for name, array in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return int(batch["attention_mask"].sum())

    return model, step


def run(work: Work) -> dict[str, float]:
    (model, step), rng = trainer(work), np.random.default_rng(0)
    batches, stride = grouped_batches(work.records(), work.tokens, rng), max(GROUP // work.steps, 1)
    step(batches[0])  # The longest, so that its memory is at hand from then on.
    next(model.parameters()).sum().item()
    began = time.perf_counter()
    tokens = sum(map(step, batches[stride // 2 :: stride]))
    next(model.parameters()).sum().item()  # Waits for the device.
    return {"tokens_per_second": tokens / (time.perf_counter() - began), "compile_seconds": 0.0}


if __name__ == "__main__":
    serve(run)
