"""The checks of a file without columns."""

from collections.abc import Iterator

from mlm_tpu.readers import non_text
from mlm_tpu.readers.columns import is_usual_name
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.csv_detection import has_usual_header, looks_like_csv
from mlm_tpu.readers.samples import NEVER_TEXT, Finding, Sample, classify, example_of, transformed

_MIN_TABLE_ROWS = 3
_AS_IT_IS = "or set data.format=text to read it as it is."


def check_text(corpus: Corpus, sample: Sample) -> Iterator[Finding]:
    options = corpus.options
    if options.format == "text":
        return
    kind = classify(corpus, sample.file, sample.records)
    example = example_of(sample.records)
    if kind == non_text.JSON:
        remedy = f"Set data.format=jsonl or data.format=json, {_AS_IT_IS}"
        yield Finding(kind, f"{sample.file} is read as text, but holds raw JSON: {example}.\n{remedy}", refuses=True)
    elif kind == non_text.MARKUP:
        remedy = f"Strip the tags, for example with data.transform, {_AS_IT_IS}"
        yield Finding(kind, f"{sample.file} holds HTML or XML markup: {example}.\n{remedy}")
    elif kind:
        remedy = f"Name the files that hold the text in {corpus.key}, {_AS_IT_IS}"
        refuses = kind in NEVER_TEXT and len(corpus.files) == 1
        yield Finding(kind, f"{sample.file} holds {kind}: {example}.\n{remedy}", refuses)
    yield from _check_table_shape(corpus, sample, holds_text=kind is None)


def _check_table_shape(corpus: Corpus, sample: Sample, *, holds_text: bool) -> Iterator[Finding]:
    head = sample.detected.head
    first_line = sample.records[0].text.partition("\n")[0]
    has_header = has_usual_header(head) or is_usual_name(first_line)
    trains_on_header = has_header and not corpus.options.header
    if trains_on_header:
        [after_transform] = transformed(corpus, sample.file, sample.records[:1])
        trains_on_header = after_transform.startswith(first_line)
    as_table = f"Set data.format=csv or data.format=tsv, {_AS_IT_IS}"
    if trains_on_header and has_usual_header(head):
        message = f"{sample.file} is read as text, but starts like a table with a header: {first_line[:80]!r}."
        yield Finding("table", f"{message}\n{as_table}", refuses=True)
    elif trains_on_header:
        remedy = f"Set data.header={sample.records[0].place} to skip it, {_AS_IT_IS}"
        yield Finding("header", f"{sample.file} starts with {first_line!r}, which may be a header.\n{remedy}")
    elif holds_text and not corpus.transform and _looks_like_table(sample):
        message = f"{sample.file} is read as text, but looks like a table: {first_line[:80]!r}."
        yield Finding("table", f"{message}\n{as_table}")


def _looks_like_table(sample: Sample) -> bool:
    if len(sample.records) < _MIN_TABLE_ROWS:
        return False
    tab_counts = {record.text.count("\t") for record in sample.records if record.text}
    has_equal_tabs = len(tab_counts) == 1 and tab_counts != {0}
    return has_equal_tabs or looks_like_csv(sample.detected.head)


def check_json_strings(corpus: Corpus, sample: Sample) -> Iterator[Finding]:
    options = corpus.options
    cause = f"{sample.file} is a list of strings, without columns"
    if options.group_column:
        message = f"{cause}, but data.holdout_by names one.\nSet data.holdout_by=file, or remove it."
        yield Finding("holdout_by", message, refuses=True)
    if options.join is not None or len(options.columns) > 1:
        message = f"{cause}, so one list is read and data.join has no effect.\nSave it with one object per record."
        yield Finding("join", message)
    kind = None if sample.detected.has_token_ids else classify(corpus, sample.file, sample.records)
    if kind:
        yield Finding(kind, f"{sample.file} holds {kind}: {example_of(sample.records)}.\nCheck {corpus.key}.")
