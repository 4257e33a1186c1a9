"""What became of every record and token of a corpus."""

from collections.abc import Iterator

import numpy as np

from mlm_tpu import console
from mlm_tpu.batching.packing import Sizes
from mlm_tpu.commands.data import SPLITS
from mlm_tpu.commands.job import Job
from mlm_tpu.store.token_store import Records
from mlm_tpu.tokenization import residues

_MANY_UNKNOWN = 0.01
_BAR = 40


def account(job: Job) -> Iterator[str]:
    division, store = job.division, job.train_records.store
    tally, tokens = store.counts, int(store.lengths.sum())
    files = sum(len(corpus.files) for corpus in job.data.corpora["train"])
    yield (
        f"Read: {tally['read']:,} records from {files:,} file(s), besides {tally['empty']:,} empty ones and "
        f"{tally['skipped']:,} bad ones that were skipped"
    )
    if store.notes:
        yield f"Found: {'; '.join(store.notes)}"
    if "fasta_gaps" in tally:
        yield (
            "FASTA: {fasta_lower_case:,} entries with lower case read as capitals, {fasta_gaps:,} gaps and "
            "{fasta_stops:,} final stops dropped".format_map(tally)
        )
    if job.config.tokenizer.source in residues.KINDS:
        yield f"Residues: {', '.join(residues.policy(job.config.tokenizer.source, tally))}"
    yield (
        f"Dropped: {tally['dropped']:,} by data.transform, {tally['without_tokens']:,} without a token, "
        f"{division.withheld:,} for being too like the {len(division.validation or ()):,} held out"
    )
    if job.config.data.deduplicate:
        yield f"Duplicates: {division.duplicates:,} removed"
    else:
        remedy = "; data.deduplicate=true removes them" if division.duplicates else ""
        yield f"Duplicates: {division.duplicates:,} kept{remedy}"
    yield (
        f"Tokenizer: {job.tokenizer.size:,} tokens; {tokens / tally['words']:,.2f} tokens per word, "
        f"{tally['unknown_tokens'] / tokens:.2%} unknown"
    )
    for split in SPLITS:
        if records := job.records(split):
            size = f"{len(records):,} records, {records.lengths.sum():,} tokens"
            yield f"{split.capitalize()}: {size}{_overlong(job, records)}"


def _overlong(job: Job, records: Records) -> str:
    if job.config.batch.packing == "concat":
        return ""
    longest = Sizes(job.objective, job.config.batch.max_length).longest
    excess = np.maximum(records.lengths - longest, 0)
    fate = {
        "crop": f"cropped, which leaves out {excess.sum():,} tokens an epoch",
        "truncate": f"truncated, which cuts {excess.sum():,} tokens",
        "split": "split, which cuts no token",
    }[job.overlong]
    return f"; {np.count_nonzero(excess):,} longer than {longest} tokens are {fate}" if excess.any() else ""


def length_histogram(job: Job) -> Iterator[str]:
    counts = np.bincount(np.ceil(np.log2(job.train_records.lengths)).astype(int))
    yield "Lengths of the training records, in tokens:"
    for power in range(np.flatnonzero(counts)[0], len(counts)):
        bar = "#" * int(np.ceil(_BAR * counts[power] / counts.max()))
        yield f"  up to {2**power:>11,}  {counts[power]:>13,}  {bar}".rstrip()


def warn_about_data(job: Job) -> None:
    store, validation, data = job.train_records.store, job.records("validation"), job.config.data
    if (unknown := store.counts["unknown_tokens"] / store.lengths.sum()) > _MANY_UNKNOWN:
        console.warn(
            f"{unknown:.1%} of the tokens are unknown to the tokenizer. Check data.column and tokenizer.source."
        )
    for split in job.data.corpora:
        if (records := job.records(split)) and (skipped := records.store.counts["skipped"]):
            console.warn(f"{skipped:,} bad record(s) of data.{split} were skipped. data.on_error=stop shows the first.")
    if len(job.tokenizer.residues) >= 20 and residues.look_like_dna(store.counts):
        console.warn("The tokenizer is for proteins, but the records look like DNA. Check data.column, or use dna.")
    if job.holds_sequences and job.config.batch.packing == "concat":
        console.warn(
            "With batch.packing=concat, each sequence attends to its neighbours. The default keeps them apart."
        )
    if validation is None and data.holdout:
        unit = "value to hold out by" if data.holdout_by else "distinct record"
        console.warn(f"The corpus has only one {unit}, so it trains without validation.")
    if validation and data.holdout_by and not data.validation and len(validation) > len(job.train_records):
        console.warn("The held-out groups have more records than are left to train on. Change data.holdout_by.")
    if validation and data.validation and (seen := np.isin(validation.store.hashes, store.hashes).sum()):
        console.warn(f"{seen:,} of {len(validation):,} validation records are in data.train too.")
