"""Finding the parts of a corpus in the cache, and having the missing ones written."""

import heapq
import pickle
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial

import loky

from mlm_tpu import console
from mlm_tpu.cache import Cache
from mlm_tpu.errors import UserError
from mlm_tpu.prefetch import map_in_threads
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.store.building.part_files import PART_FILE, list_files, read_part_json
from mlm_tpu.store.building.part_jobs import Job, cores_per_worker, write_pickled
from mlm_tpu.store.building.part_plans import PartPlan, find_pieces, plan_parts
from mlm_tpu.store.building.processes import map_in_processes
from mlm_tpu.store.building.ray_cluster import write_on_ray
from mlm_tpu.store.building.workers import EVERY_CORE, Workers
from mlm_tpu.store.parts import Part
from mlm_tpu.tokenization.tokenizer import Tokenizer

MIN_BYTES_FOR_PROCESSES = 8 << 20  # Less is tokenized in about the time that they take to start.


class PartBuilder:
    """Finds or builds the parts of one corpus and one tokenizer. Making one reads nothing."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, cache: Cache, workers: Workers = EVERY_CORE) -> None:
        self._corpus = corpus
        self._tokenizer = tokenizer
        self._cache = cache
        self._workers = workers
        self._job = Job(corpus, tokenizer, cache)

    def cut_files(self) -> None:
        """Find the pieces of the files. Of remote ones, the cache then has them for every other host."""
        find_pieces(self._corpus, self._cache)

    def write_share(self, host: int, hosts: int) -> None:
        """Write the missing parts that fall to `host`, of `hosts` that build the store together."""
        # All parts are divided, and not the missing ones, since hosts that look at different moments miss others.
        share = _divide(list(self._distinct_plans.values()), hosts)[host]
        title = f"Tokenizing {self._corpus.key}"
        self._find_or_write(share, f"{title}, share {host + 1} of {hosts}" if hosts > 1 else title)

    def parts(self) -> list[Part]:
        """All the parts, in file order. Those that are missing are written first."""
        by_folder = self._find_or_write(list(self._distinct_plans.values()), f"Tokenizing {self._corpus.key}")
        parts = [by_folder[plan.folder] for plan in self._plans]
        if not any(part.shards for part in parts):
            raise self._empty_error(sum((part.counts for part in parts), Counter[str]()))
        return parts

    def rebuild(self, file: str) -> None:
        """Write a missing or damaged file, "parts/KEY/NAME", again. One of another corpus is left as it is."""
        folder, _, name = file.rpartition("/")
        if folder in self._distinct_plans:
            self._job.write(self._distinct_plans[folder], loky.cpu_count(), damaged=name)

    @cached_property
    def _plans(self) -> list[PartPlan]:
        return plan_parts(self._corpus, self._tokenizer, self._cache)

    @cached_property
    def _distinct_plans(self) -> dict[str, PartPlan]:
        """By folder. Of identical files, the first is read."""
        plans: dict[str, PartPlan] = {}
        for plan in self._plans:
            plans.setdefault(plan.folder, plan)
        return plans

    def _find_or_write(self, plans: list[PartPlan], title: str) -> dict[str, Part]:
        """The parts of these plans, by folder."""
        parts = self._find(plans)
        missing = [plan for plan in plans if plan.folder not in parts]
        if not missing:
            return parts
        if parts:
            title += f", after {len(parts):,} finished part(s)"
        bytes_read = [0] * len(missing)
        with console.progress_bar(title, sum(plan.size for plan in missing), in_bytes=True) as bar:

            def on_progress(index: int, part_bytes: int) -> None:
                bar.done += part_bytes - bytes_read[index]
                bytes_read[index] = part_bytes

            return parts | {part.folder: part for part in self._write(missing, on_progress)}

    def _write(self, plans: list[PartPlan], on_progress: Callable[[int, int], None]) -> list[Part]:
        """`on_progress(index, bytes)` is told how much of a plan has been read."""
        if self._workers.ray_address:
            return write_on_ray(self._workers.ray_address, self._job, plans, on_progress)

        cores = loky.cpu_count()  # It heeds the process's affinity and a container's quota.
        processes = min(self._workers.processes or cores, len(plans))
        is_small = sum(plan.size for plan in plans) < MIN_BYTES_FOR_PROCESSES
        transform = self._corpus.transform
        if processes == 1 or is_small or (transform and not transform.loads_in_workers):
            return [self._job.write(plan, cores, partial(on_progress, index)) for index, plan in enumerate(plans)]

        worker_cores = max(cores_per_worker(plans, cores), cores // processes)
        return map_in_processes(
            partial(write_pickled, pickle.dumps(self._job), cores=worker_cores),
            plans,
            processes=processes,
            environment={"RAYON_NUM_THREADS": str(worker_cores), "OMP_NUM_THREADS": str(worker_cores)},
            on_progress=on_progress,
        )

    def _find(self, plans: list[PartPlan]) -> dict[str, Part]:
        """Those of these parts that are finished, by folder."""
        home = self._cache.home
        all_folders = {f"parts/{name}" for name in list_files(home, "parts")}
        begun = [plan.folder for plan in plans if plan.folder in all_folders]

        def read(folder: str) -> Part | None:
            return read_part_json(home, folder, PART_FILE, list_files(home, folder))

        return {part.folder: part for part in map_in_threads(read, begun) if part}

    def _empty_error(self, counts: Counter[str]) -> UserError:
        if counts["without_tokens"]:
            return UserError(f"The tokenizer finds no token in {self._corpus.key}.\nUse another tokenizer.source.")
        return self._corpus.empty_error(counts["skipped"], counts["empty"])


def _divide(plans: list[PartPlan], hosts: int) -> list[list[PartPlan]]:
    """Each host's parts, in file order. From the largest down, a part goes to the host that has the fewest bytes."""
    loads = [(0, host) for host in range(hosts)]
    owners = {}
    for plan in sorted(plans, key=lambda plan: plan.size, reverse=True):
        load, host = loads[0]
        heapq.heapreplace(loads, (load + plan.size, host))
        owners[plan.folder] = host
    return [[plan for plan in plans if owners[plan.folder] == host] for host in range(hosts)]
