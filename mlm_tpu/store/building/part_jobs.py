"""What the parts of one corpus have in common, and what a worker does with it."""

import functools
import math
import pickle
from collections.abc import Callable
from typing import NamedTuple

from mlm_tpu.cache import Cache
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.store.building.part_plans import PartPlan
from mlm_tpu.store.building.part_writer import PartWriter
from mlm_tpu.store.parts import Part
from mlm_tpu.tokenization.tokenizer import Tokenizer


class Job(NamedTuple):
    corpus: Corpus
    tokenizer: Tokenizer
    cache: Cache

    def write(
        self, plan: PartPlan, cores: int, report: Callable[[int], None] = lambda _: None, damaged: str | None = None
    ) -> Part:
        """See `PartWriter`."""
        return PartWriter(plan, self.corpus, self.tokenizer, self.cache, report).write(cores, damaged)


@functools.lru_cache(maxsize=1)
def unpickle_job(pickled_job: bytes) -> Job:
    """A worker loads the tokenizer and data.transform once, and keeps their caches from part to part."""
    return pickle.loads(pickled_job)


def write_pickled(pickled_job: bytes, plan: PartPlan, report: Callable[[int], None], cores: int) -> Part:
    return unpickle_job(pickled_job).write(plan, cores, report)


def cores_per_worker(plans: list[PartPlan], cores: int) -> int:
    """Enough for the tokenizer's threads to finish the largest part no later than the other workers finish the rest."""
    sizes = [max(plan.size, 1) for plan in plans]
    return math.ceil(cores * max(sizes) / sum(sizes))
