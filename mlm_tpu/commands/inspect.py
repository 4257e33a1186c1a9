"""`inspect`: records as they are read, and examples as the model sees them."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from mlm_tpu import console
from mlm_tpu.batching.loader import Arrays
from mlm_tpu.batching.unpacking import Segment, segments
from mlm_tpu.commands.data import corpora_of
from mlm_tpu.commands.job import Job
from mlm_tpu.config.schema import Config
from mlm_tpu.tokenization.tokenizer import Tokenizer

_SAMPLE_LENGTH = 32


def records(config: Config) -> Iterator[str]:
    return (record for corpus in corpora_of(config.data, "train") for record in corpus.records())


def examples(config: Config, count: int) -> Iterator[str]:
    job = Job.for_reading(config)
    loader = job.train_loader
    batches = (loader.batch(number) for number in range(loader.schedule.epoch_steps))
    return islice((_show(job.tokenizer, batch, segment) for batch in batches for segment in segments(batch)), count)


def filled_in(tokenizer: Tokenizer, batch: Arrays, guesses: np.ndarray, count: int = 3) -> list[str]:
    """A few examples that are short enough to read, with the model's guesses."""
    found = sorted((s for s in segments(batch) if len(s.targets)), key=lambda s: abs(len(s.inputs) - _SAMPLE_LENGTH))
    return [_show(tokenizer, batch, segment, guesses) for segment in found[:count]]


def _show(tokenizer: Tokenizer, batch: Arrays, segment: Segment, guesses: np.ndarray | None = None) -> str:
    def targets(array: np.ndarray) -> str:
        ids = array[segment.row, segment.targets]
        if "positions" not in batch:
            return tokenizer.decode(ids)
        return " | ".join(tokenizer.decode([token]).strip() for token in ids)

    lines = {
        "input": tokenizer.decode(batch["input_ids"][segment.row, segment.inputs]),
        "target": targets(batch["labels"]),
    }
    if guesses is not None:
        lines["model"] = targets(guesses)
    return "".join(f"{name + ':':8}{console.printable(text)}\n" for name, text in lines.items())
