"""Reading the FILE of `embed`, `score` and `predict` in chunks, so that memory does not grow with its size."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

from mlm_tpu import console
from mlm_tpu.commands.stages.model_source import find_run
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
    """Warn of a file that looks misread. Its results are soon seen, unlike those of training, so it is not refused."""
    for warning in check_corpus(corpus, only_warn=True):
        console.warn(warning)


def describe_and_check_rows(corpus: Corpus, read: Reader) -> None:
    """Say what is read. `check_content` follows unless it would read other texts: it knows no lists or pairs."""
    context = ReadContext(corpus.options)
    first = next(read(corpus, context, None), None)
    if context.notes:
        console.say(f"Detected: {'; '.join(context.notes)}")
    has_words = first is not None and isinstance(first.text, list)
    if not has_words and (corpus.options.columns or corpus.options.pair is None):
        check_content(corpus)


def as_in_fine_tuning(corpus: Corpus, model: str) -> Corpus:
    """For a fine-tuning run, the corpus with the run's columns, if the user names none and the first file has them."""
    run, _ = find_run(model, "MODEL")
    manifest = run.read_manifest() if run else None
    if not manifest or not manifest.config.objective.is_fine_tuning:
        return corpus
    data = manifest.config.data
    trained = data.options(data.sources("train")[0], "train")
    given = corpus.options
    if trained.transform and not given.transform:
        console.warn(f"The run was fine-tuned with data.transform={trained.transform}. Set it here too.")

    columns = [*trained.columns, *([] if trained.pair is None else [trained.pair])]
    # A number or a pattern may mean another column in a file that has no labels.
    are_names = all(isinstance(column, str) and "*" not in column for column in columns)
    if given.columns or given.pair is not None or not columns or not are_names:
        return corpus
    join = trained.join if given.join is None else given.join
    options = given.model_copy(update={"column": trained.column, "pair": trained.pair, "join": join})
    with_columns = Corpus(corpus.key, corpus.files, options)
    context = ReadContext(options)
    with suppress(UserError):  # Any error but a missing column comes again when the file is read.
        next(read_texts(with_columns, context, None), None)
    return with_columns if context.detected.text_columns else corpus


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


def read_texts(corpus: Corpus, context: ReadContext, bar: console.ProgressBar | None) -> Iterator[Row]:
    """Rows as fine-tuning reads them. One that data.transform drops is empty."""
    return read_rows(corpus, context, bar, keep_dropped=True)


def read_texts_to_tag(corpus: Corpus, context: ReadContext, bar: console.ProgressBar | None) -> Iterator[Row]:
    """A text such as `['a', 'b']` is a list of words, as it is in training beside a list of tags."""
    for row in read_texts(corpus, context, bar):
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
