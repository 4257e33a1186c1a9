"""Checking, on the first records of each file, that a corpus is read as its owner means it to be.

The checks only refuse or warn. They never change a record, so they hold for a token store of any age.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest
from mlm_tpu.errors import UserError
from mlm_tpu.readers import non_text
from mlm_tpu.readers.columns import describe_columns, describe_nested, is_usual_name, normalize_name
from mlm_tpu.readers.context import Detected, RawRecord, ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.csv_detection import has_usual_header, looks_like_csv
from mlm_tpu.readers.csv_header import ambiguous_header_error
from mlm_tpu.readers.csv_layout import CsvRow
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.readers.missed_header import may_be_header
from mlm_tpu.storage import Location

_VERSION = 1  # of the checks. Raise it with a new one, so that corpora which passed are checked again.
_SAMPLE_RECORDS = 100
_SAMPLE_CHARACTERS = 1 << 22
_MAX_FILES_WITHOUT_PROGRESS_BAR = 200
_MAX_SHOWN_CHARACTERS = 60
_MIN_TABLE_ROWS = 3
_NEVER_TEXT = (non_text.URLS, non_text.FILE_NAMES, non_text.JSON)


class _Finding(NamedTuple):
    kind: str  # Only the first warning of each kind is shown.
    message: str  # the cause and the remedy
    refuses: bool = False


@dataclass(frozen=True)
class _Sample:
    file: Location
    detected: Detected
    records: list[RawRecord]


def check_corpus(corpus: Corpus, files: Sequence[Location] | None = None) -> list[str]:
    """Refuse a corpus that looks misread, and return warnings about what is only doubtful."""
    files = files or corpus.files
    warnings: dict[str, list[str]] = {}
    with ExitStack() as stack:
        bar = None
        if len(files) > _MAX_FILES_WITHOUT_PROGRESS_BAR:
            bar = stack.enter_context(console.progress_bar(f"Checking {corpus.key}", len(files)))
        for finding in _findings(corpus, _samples(corpus, files, bar)):
            if finding.refuses:
                raise UserError(finding.message)
            warnings.setdefault(finding.kind, []).append(finding.message.replace("\n", " "))
    return [
        first + (f" The same holds {len(more):,} more time(s)." if more else "") for first, *more in warnings.values()
    ]


def check_corpus_once(corpus: Corpus, cache: Cache) -> list[str]:
    """`check_corpus`, whose warnings the cache remembers for as long as the corpus is unchanged."""
    name = digest([_VERSION, fingerprint([corpus], cache), [str(file) for file in corpus.files]])
    entry = (cache.shared or cache.root) / "checks" / name
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError):  # A damaged entry is written anew.
        return [str(warning) for warning in json.loads(entry.read_bytes())["warnings"]]
    warnings = check_corpus(corpus)
    storage.write_text(entry, json.dumps({"warnings": warnings}))
    return warnings


def _samples(corpus: Corpus, files: Sequence[Location], bar: console.ProgressBar | None) -> Iterator[_Sample]:
    max_records = corpus.options.max_records
    sampled = 0
    for file in files:
        sample = _take_sample(
            corpus, file, min(_SAMPLE_RECORDS, max_records - sampled if max_records else _SAMPLE_RECORDS)
        )
        yield sample
        sampled += sum(1 for record in sample.records if record.text)
        if max_records and sampled >= max_records:
            return
        if bar:
            bar.done += 1


def _take_sample(corpus: Corpus, file: Location, count: int) -> _Sample:
    context = ReadContext(corpus.options)
    records = []
    characters = 0
    try:
        with closing(corpus.raw_records([file], context)) as raw_records:
            for record in islice(raw_records, count):
                records.append(record)
                characters += len(record.text)
                if characters > _SAMPLE_CHARACTERS:
                    break
    finally:
        _refuse_code_fence(file, context)  # It is the true cause of whatever else went wrong.
    return _Sample(file, context.detected, records)


def _refuse_code_fence(file: Location, context: ReadContext) -> None:
    is_fenced = context.detected.head.lstrip().startswith("```")
    if is_fenced and context.detected.format != "text" and context.options.on_error != "skip":
        raise UserError(f"{file} is wrapped in a Markdown code fence.\nRemove the lines that start with ```.") from None


def _findings(corpus: Corpus, samples: Iterator[_Sample]) -> Iterator[_Finding]:
    first_table = None
    documents: list[_Sample] = []  # Under data.unit=file, they are judged together.
    for sample in samples:
        detected = sample.detected
        if not sample.records or detected.format in ("", "fasta"):
            continue
        if detected.format == "text" and corpus.options.unit == "file":
            if len(documents) < _SAMPLE_RECORDS:
                documents.append(sample)
        elif detected.format == "text":
            yield from _check_text(corpus, sample)
        elif not detected.text_columns:
            yield from _check_json_strings(corpus, sample)
        else:
            first_table = first_table or sample
            yield from _check_header(corpus, sample)
            yield from _check_columns(corpus, sample)
            yield from _check_agreement(corpus, first_table, sample)
            if not any(first_table.detected.names):
                first_table = sample
    if documents:
        records = [document.records[0] for document in documents]
        yield from _check_text(corpus, _Sample(documents[0].file, Detected("text"), records))


def _check_text(corpus: Corpus, sample: _Sample) -> Iterator[_Finding]:
    options = corpus.options
    if options.format == "text":
        return
    kind = _classify(corpus, sample.file, sample.records)
    example = _example(sample.records)
    as_it_is = "or set data.format=text to train on it as it is."
    if kind == non_text.JSON:
        remedy = f"Set data.format=jsonl or data.format=json, {as_it_is}"
        yield _Finding(kind, f"{sample.file} is read as text, but holds raw JSON: {example}.\n{remedy}", refuses=True)
    elif kind == non_text.MARKUP:
        remedy = f"Strip the tags, for example with data.transform, {as_it_is}"
        yield _Finding(kind, f"{sample.file} holds HTML or XML markup: {example}.\n{remedy}")
    elif kind:
        remedy = f"Name the files that hold the text in {corpus.key}, {as_it_is}"
        refuses = kind in _NEVER_TEXT and len(corpus.files) == 1
        yield _Finding(kind, f"{sample.file} holds {kind}: {example}.\n{remedy}", refuses)

    head = sample.detected.head
    first_line = sample.records[0].text.partition("\n")[0]
    has_header = has_usual_header(head) or is_usual_name(first_line)
    is_kept = (
        has_header
        and not options.header
        and _transformed(corpus, sample.file, sample.records[:1])[0].startswith(first_line)
    )
    as_table = f"Set data.format=csv or data.format=tsv, {as_it_is}"
    if is_kept and has_usual_header(head):
        message = f"{sample.file} is read as text, but starts like a table with a header: {first_line[:80]!r}."
        yield _Finding("table", f"{message}\n{as_table}", refuses=True)
    elif is_kept:
        remedy = f"Set data.header={sample.records[0].place} to skip it, {as_it_is}"
        yield _Finding("header", f"{sample.file} starts with {first_line!r}, which may be a header.\n{remedy}")
    elif not kind and not corpus.transform and len(sample.records) >= _MIN_TABLE_ROWS and looks_like_csv(head):
        message = f"{sample.file} is read as text, but looks like a table: {first_line[:80]!r}."
        yield _Finding("table", f"{message}\n{as_table}")


def _check_json_strings(corpus: Corpus, sample: _Sample) -> Iterator[_Finding]:
    options = corpus.options
    cause = f"{sample.file} is a list of strings, without columns"
    if options.group_column:
        message = f"{cause}, but data.holdout_by names one.\nSet data.holdout_by=file, or remove it."
        yield _Finding("holdout_by", message, refuses=True)
    if options.join is not None or len(options.columns) > 1:
        message = f"{cause}, so one list is read and data.join has no effect.\nSave it with one object per record."
        yield _Finding("join", message)
    kind = _classify(corpus, sample.file, sample.records)
    if kind:
        yield _Finding(kind, f"{sample.file} holds {kind}: {_example(sample.records)}.\nCheck {corpus.key}.")


def _check_header(corpus: Corpus, sample: _Sample) -> Iterator[_Finding]:
    detected = sample.detected
    if corpus.options.header is not None or detected.first_row_line is None:
        return
    if may_be_header(detected.sample, detected.text_columns):
        row = CsvRow(detected.first_row_line, [cell or "" for cell in detected.sample[0]])
        error = ambiguous_header_error(row, ReadContext(corpus.options, file=sample.file))
        yield _Finding("header", str(error), refuses=True)


def _check_columns(corpus: Corpus, sample: _Sample) -> Iterator[_Finding]:
    """A column that was detected is refused where it cannot be right. One that the user chose gets a warning."""
    detected = sample.detected
    is_joined = corpus.options.join is not None
    columns = detected.text_columns[:1] if is_joined else detected.text_columns[:_SAMPLE_RECORDS]
    for position, index in enumerate(columns):
        records = sample.records if is_joined else sample.records[position :: len(detected.text_columns)]
        kind = _classify(corpus, sample.file, records)
        if kind is None:
            continue
        cause = f"{sample.file}: the column {describe_columns(detected.names, [index])} holds {kind}"
        cause += f": {_example(records)}."
        if kind == non_text.MARKUP:
            yield _Finding(kind, f"{cause}\nIf it is not wanted, strip the tags with data.transform.")
        elif corpus.options.columns:
            yield _Finding(kind, f"{cause}\nCheck data.column.")
        else:
            hint = _describe_alternatives(detected)
            remedy = "Set data.column to the column with the records, or to this one to train on it all the same."
            yield _Finding(kind, f"{cause}{hint}\n{remedy}", refuses=bool(hint) or kind in _NEVER_TEXT)


def _describe_alternatives(detected: Detected) -> str:
    """A sentence on where else the table has text, or nothing."""
    others = _other_text_columns(detected)
    nested = describe_nested(detected.names[detected.top_level_columns :])
    if others:
        return f" There is text in {describe_columns(detected.names, others)}{nested}."
    return f" It has other columns{nested}." if nested else ""


def _other_text_columns(detected: Detected) -> list[int]:
    others = []
    for index in range(detected.top_level_columns):
        cells = [row[index] or "" for row in detected.sample[:_SAMPLE_RECORDS] if index < len(row)]
        varies = len({cell.strip() for cell in cells} - {""}) > 1
        if index not in detected.text_columns and varies and non_text.classify(cells) in (None, non_text.MARKUP):
            others.append(index)
    return others


def _check_agreement(corpus: Corpus, first: _Sample, sample: _Sample) -> Iterator[_Finding]:
    """Whether two tables give the same columns, unless data.column chooses them by name."""
    columns = corpus.options.columns
    if columns and all(isinstance(column, str) for column in columns):
        return
    first_names = _chosen_names(first.detected)
    names = _chosen_names(sample.detected)
    if all(first_names) and all(names):
        agrees = names == first_names
    else:
        has_one_column = 1 in (len(first.detected.names), len(sample.detected.names))
        agrees = has_one_column or sample.detected.text_columns == first.detected.text_columns
    if agrees:
        return

    is_reordered = set(first_names).issubset(map(normalize_name, sample.detected.names))
    first_listed = describe_columns(first.detected.names, first.detected.text_columns)
    listed = describe_columns(sample.detected.names, sample.detected.text_columns)
    message = (
        f"The files of {corpus.key} do not share a column: {first.file} gives {first_listed}, "
        f"but {sample.file} gives {listed}.\n"
        "Set data.column to a name that all have, or make each a source: [{path: ..., column: ...}, ...]."
    )
    yield _Finding("agreement", message, refuses=not columns or is_reordered)


def _chosen_names(detected: Detected) -> list[str]:
    return [normalize_name(detected.names[index]) for index in detected.text_columns]


def _classify(corpus: Corpus, file: Location, records: list[RawRecord]) -> str | None:
    """What the records are instead of text, unless data.transform makes text of them."""
    kind = non_text.classify([record.text for record in records])
    if kind and corpus.transform:
        return non_text.classify(_transformed(corpus, file, records))
    return kind


def _transformed(corpus: Corpus, file: Location, records: list[RawRecord]) -> list[str]:
    context = ReadContext(corpus.options, file=file)
    return [corpus.apply_transform(record, context) if record.text else "" for record in records]


def _example(records: list[RawRecord]) -> str:
    text = next((record.text for record in records if record.text), "")
    return repr(text[:_MAX_SHOWN_CHARACTERS])
