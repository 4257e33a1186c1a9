"""The checks of a table: its header, the columns that are read, and whether other tables give the same."""

from collections.abc import Iterator

from mlm_tpu.readers import non_text
from mlm_tpu.readers.columns import describe_columns, describe_nested, normalize_name
from mlm_tpu.readers.context import Detected, ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.csv_header import ambiguous_header_error
from mlm_tpu.readers.csv_layout import CsvRow
from mlm_tpu.readers.missed_header import may_be_header
from mlm_tpu.readers.samples import NEVER_TEXT, SAMPLE_RECORDS, Finding, Sample, classify, example_of


def check_header(corpus: Corpus, sample: Sample) -> Iterator[Finding]:
    detected = sample.detected
    if corpus.options.header is not None or detected.first_row_line is None:
        return
    if may_be_header(detected.sample, detected.text_columns):
        row = CsvRow(detected.first_row_line, [cell or "" for cell in detected.sample[0]])
        error = ambiguous_header_error(row, ReadContext(corpus.options, file=sample.file))
        yield Finding("header", str(error), refuses=True)


def check_columns(corpus: Corpus, sample: Sample) -> Iterator[Finding]:
    """A column that was detected is refused where it cannot be right. One that the user chose gets a warning."""
    detected = sample.detected
    if detected.has_token_ids:
        return
    is_joined = corpus.options.join is not None
    columns = detected.text_columns[:1] if is_joined else detected.text_columns[:SAMPLE_RECORDS]
    for position, index in enumerate(columns):
        records = sample.records if is_joined else sample.records[position :: len(detected.text_columns)]
        kind = classify(corpus, sample.file, records)
        if kind is None:
            continue
        cause = f"{sample.file}: the column {describe_columns(detected.names, [index])} holds {kind}"
        cause += f": {example_of(records)}."
        if kind == non_text.MARKUP:
            yield Finding(kind, f"{cause}\nIf it is not wanted, strip the tags with data.transform.")
        elif corpus.options.columns:
            yield Finding(kind, f"{cause}\nCheck data.column.")
        else:
            hint = _describe_alternatives(detected)
            remedy = "Set data.column to the column with the records, or to this one to read it all the same."
            yield Finding(kind, f"{cause}{hint}\n{remedy}", refuses=bool(hint) or kind in NEVER_TEXT)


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
        cells = [row[index] or "" for row in detected.sample[:SAMPLE_RECORDS] if index < len(row)]
        varies = len({cell.strip() for cell in cells} - {""}) > 1
        if index not in detected.text_columns and varies and non_text.classify(cells) in (None, non_text.MARKUP):
            others.append(index)
    return others


def check_agreement(corpus: Corpus, first: Sample, sample: Sample) -> Iterator[Finding]:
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
    yield Finding("agreement", message, refuses=not columns or is_reordered)


def _chosen_names(detected: Detected) -> list[str]:
    return [normalize_name(detected.names[index]) for index in detected.text_columns]
