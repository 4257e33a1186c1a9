"""Reading the FILE of `embed`, `score` and `predict` in chunks, so that memory does not grow with its size."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

from mlm_tpu import console
from mlm_tpu.commands.stages.sources import find_corpora
from mlm_tpu.config.loading import load_config
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.config.yaml_nodes import quote_key
from mlm_tpu.errors import UserError
from mlm_tpu.readers.checks import check_corpus
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.rows import Row, as_text, read_rows
from mlm_tpu.readers.spelled_lists import parse_list

Reader = Callable[[Corpus, ReadContext, console.ProgressBar | None], Iterator[Row]]

_NEVER_READ = ("label", "label_separator", "split_column", "holdout_by")
_USUAL_VARIANT_COLUMNS = ("mutant", "variant", "mutation", "mutants", "variants", "mutations")
_CHARACTERS_PER_ROW = 16  # what a row counts besides its text, so that empty ones fill a chunk too


def open_corpus(file: str, overrides: Sequence[str], *, takes_pairs: bool = False) -> Corpus:
    names = [
        name for name in ReadingOptions.model_fields if name not in _NEVER_READ and (takes_pairs or name != "pair")
    ]
    keys = [f"data.{name}" for name in names]
    for override in overrides:
        key = override.partition("=")[0]
        if key not in keys:
            raise UserError(f"{quote_key(key)} has no effect here.\nSet only: {', '.join(keys)}.")
    # Only the reading options of this config count. Its task is one that takes data.pair.
    file_setting = f"data.train={json.dumps(file, ensure_ascii=False)}"
    config = load_config("demo", [*overrides, file_setting, "objective.name=classification"])
    [corpus] = find_corpora(config.data, "train", key="FILE")
    return corpus


def check_content(corpus: Corpus) -> None:
    """Refuse a file that looks misread, and warn of a doubtful one."""
    for warning in check_corpus(corpus):
        console.warn(warning)


def check_row_content(corpus: Corpus, read: Reader) -> None:
    """`check_content`, where its reader, which knows neither lists of words nor pairs, finds the rows' texts."""
    first = next(read(corpus, ReadContext(corpus.options), None), None)
    has_words = first is not None and isinstance(first.text, list)
    if not has_words and (corpus.options.columns or corpus.options.pair is None):
        check_content(corpus)


def with_variant_column(corpus: Corpus) -> Corpus:
    """The corpus with a usual name for data.column, if that is not set and the first file has such a column."""
    if corpus.options.columns:
        return corpus
    for name in _USUAL_VARIANT_COLUMNS:
        options = corpus.options.model_copy(update={"column": name})
        context = ReadContext(options)
        # Any error but a missing column comes again when the file is read.
        with suppress(UserError), closing(corpus.raw_records(corpus.files, context)) as records:
            next(records, None)
        if context.detected.text_columns:
            return Corpus(corpus.key, corpus.files, options)
    return corpus


def read_records(corpus: Corpus, context: ReadContext, bar: console.ProgressBar | None) -> Iterator[Row]:
    """Every record as pretraining reads it, empty ones too. One that data.transform drops is empty."""
    for record in islice(corpus.raw_records(corpus.files, context, bar), corpus.options.max_records):
        assert context.file is not None
        text = corpus.apply_transform(record, context) if record.text else ""
        yield Row(text, context.file, record.place, group=record.label)


def read_variants(corpus: Corpus, context: ReadContext, bar: console.ProgressBar | None) -> Iterator[Row]:
    """As `read_records`, without the line such as `mutant` that may head a plain list."""
    rows = read_records(corpus, context, bar)
    return (row for row in rows if row.place != 1 or as_text(row.text).lower() not in _USUAL_VARIANT_COLUMNS)


def read_sentences(corpus: Corpus, context: ReadContext, bar: console.ProgressBar | None) -> Iterator[Row]:
    """Rows to tag. A text such as `['a', 'b']` is a list of words, as it is in training beside a list of tags."""
    for row in read_rows(corpus, context, bar):
        words = parse_list(row.text) if isinstance(row.text, str) else None
        yield row if words is None else row._replace(text=words)


def in_chunks(rows: Iterable[Row], characters: int) -> Iterator[list[Row]]:
    """Consecutive rows, until they have this many characters."""
    chunk = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(as_text(row.text)) + len(as_text(row.pair or "")) + _CHARACTERS_PER_ROW
        if size >= characters:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def row_id(row: Row, corpus: Corpus) -> str:
    """FASTA's id, or else the row's line or number, with its file if there are several."""
    return row.group or (row.where if len(corpus.files) > 1 else str(row.place))
