"""Checking, on the first records of its files, that a corpus is read as its owner means it to be.

The checks only refuse or warn. They never change a record, so they hold for a token store of any age.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest
from mlm_tpu.errors import UserError
from mlm_tpu.readers.context import Detected
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.readers.samples import SAMPLE_RECORDS, Finding, Sample, take_sample
from mlm_tpu.readers.table_checks import check_agreement, check_columns, check_header
from mlm_tpu.readers.text_checks import check_json_strings, check_text
from mlm_tpu.storage import Location
from mlm_tpu.storage_errors import STORAGE_ERRORS

_VERSION = 1  # of the checks. Raise it with a new one, so that corpora which passed are checked again.
_MAX_FILES_WITHOUT_PROGRESS_BAR = 200
_MAX_REMOTE_FILES = 32  # Each costs requests.


def check_corpus(corpus: Corpus, files: Sequence[Location] | None = None, *, only_warn: bool = False) -> list[str]:
    """Refuse a corpus that looks misread, and return warnings about what is only doubtful."""
    files = files or _files_to_check(corpus.files)
    warnings: dict[str, list[str]] = {}
    with ExitStack() as stack:
        bar = None
        if len(files) > _MAX_FILES_WITHOUT_PROGRESS_BAR:
            bar = stack.enter_context(console.progress_bar(f"Checking {corpus.key}", len(files)))
        for finding in _findings(corpus, _samples(corpus, files, bar)):
            if finding.refuses and not only_warn:
                raise UserError(finding.message)
            warnings.setdefault(finding.kind, []).append(finding.message.replace("\n", " "))
    return [f"{first} ({len(more):,} more like it)" if more else first for first, *more in warnings.values()]


def check_corpus_once(corpus: Corpus, cache: Cache) -> list[str]:
    """`check_corpus`, whose warnings the cache remembers for as long as the corpus is unchanged."""
    name = digest([_VERSION, fingerprint([corpus], cache), [str(file) for file in corpus.files]])
    entry = cache.home / "checks" / name
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError):  # A damaged entry is written anew.
        return [str(warning) for warning in json.loads(entry.read_bytes())["warnings"]]
    warnings = check_corpus(corpus)
    with suppress(*STORAGE_ERRORS):  # A cache that is read-only still serves its stores.
        storage.write_text(entry, json.dumps({"warnings": warnings}))
    return warnings


def _files_to_check(files: Sequence[Location]) -> list[Location]:
    """Every local file, and remote ones that are evenly spread from the first to the last."""
    remote = [file for file in files if storage.is_remote(file)]
    if len(remote) <= _MAX_REMOTE_FILES:
        return list(files)
    last = len(remote) - 1
    chosen = {remote[step * last // (_MAX_REMOTE_FILES - 1)] for step in range(_MAX_REMOTE_FILES)}
    return [file for file in files if file in chosen or not storage.is_remote(file)]


def _samples(corpus: Corpus, files: Sequence[Location], bar: console.ProgressBar | None) -> Iterator[Sample]:
    max_records = corpus.options.max_records
    sampled = 0
    for file in files:
        count = min(SAMPLE_RECORDS, max_records - sampled) if max_records else SAMPLE_RECORDS
        sample = take_sample(corpus, file, count)
        yield sample
        sampled += sum(1 for record in sample.records if record.text)
        if max_records and sampled >= max_records:
            return
        if bar:
            bar.done += 1


def _findings(corpus: Corpus, samples: Iterator[Sample]) -> Iterator[Finding]:
    first_table = None
    documents: list[Sample] = []  # Under data.unit=file, they are judged together.
    for sample in samples:
        detected = sample.detected
        if not sample.records or detected.format in ("", "fasta"):
            continue
        if detected.format == "text" and corpus.options.unit == "file":
            if len(documents) < SAMPLE_RECORDS:
                documents.append(sample)
        elif detected.format == "text":
            yield from check_text(corpus, sample)
        elif not detected.text_columns:
            yield from check_json_strings(corpus, sample)
        else:
            first_table = first_table or sample
            yield from check_header(corpus, sample)
            yield from check_columns(corpus, sample)
            yield from check_agreement(corpus, first_table, sample)
            if not any(first_table.detected.names):
                first_table = sample
    if documents:
        records = [document.records[0] for document in documents]
        yield from check_text(corpus, Sample(documents[0].file, Detected("text"), records))
