"""The stage that reads labelled data, checks every row, and divides the rows into splits."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from mlm_tpu import console
from mlm_tpu.architectures import FineTuningTask
from mlm_tpu.config.sources import SPLITS
from mlm_tpu.errors import UserError
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus, content_hash
from mlm_tpu.readers.rows import Row, as_text, read_rows
from mlm_tpu.store.indexing.splits import holdout_size
from mlm_tpu.tasks.labels import BadRow, clean_row
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass
class LabelledRows:
    splits: dict[str, list[Row]]  # "train", and the others that have a row
    # Rows that are "skipped" as bad, "dropped" by data.transform, "duplicates", "held_out", "withheld" as copies of
    # those, or "replaced" by their split's own files
    counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)  # what the readers detected


def read_labelled_rows(corpora: dict[str, list[Corpus]], task: FineTuningTask, tokenizer: Tokenizer) -> LabelledRows:
    """A split's own files take the place of the rows that data.split_column gives it."""
    _require_read_alike(corpora)
    result = LabelledRows({})
    for name in SPLITS:
        rows = [row for corpus in corpora.get(name, ()) for row in _read_corpus(corpus, task, tokenizer, result)]
        if name == "train":
            result.splits = {split: [row for row in rows if (row.split or name) == split] for split in SPLITS}
        elif name in corpora:
            result.counts["replaced"] += len(result.splits[name])
            result.splits[name] = [row for row in rows if row.split in (None, name)]
        if name in corpora and not result.splits[name]:
            raise UserError(f"No row of data.{name} is in the {name} split.\nCheck data.split_column.")
    result.splits = {name: rows for name, rows in result.splits.items() if rows}
    return result


def deduplicate(rows: LabelledRows, *, only_count: bool) -> None:
    """Keep the first copy of each training row, and count the others."""
    first_copies: dict[str, Row] = {}
    for row in rows.splits["train"]:
        first_copies.setdefault(repr((row.text, row.pair, row.label)), row)
    rows.counts["duplicates"] = len(rows.splits["train"]) - len(first_copies)
    if not only_count:
        rows.splits["train"] = list(first_copies.values())


def hold_out(rows: LabelledRows, share: float) -> None:
    """Move training rows to a validation split, if there is none.

    Hashes choose them, as in pretraining: rows with the same text, or of the same group, stay on one side.
    """
    if "validation" in rows.splits or not share:
        return
    train = rows.splits["train"]
    hashes = [content_hash(input_text(row) if row.group is None else row.group) for row in train]
    groups = sorted(set(hashes))
    held_groups = set(groups[: holdout_size(len(groups), share)])
    held = [row for row, group in zip(train, hashes, strict=True) if group in held_groups]
    held_texts = set(map(input_text, held))
    kept = [row for row in train if input_text(row) not in held_texts]
    if held and kept:
        rows.splits |= {"train": kept, "validation": held}
        rows.counts["held_out"] = len(held)
        rows.counts["withheld"] = len(train) - len(kept) - len(held)


def input_text(row: Row) -> str:
    """What the model is given of a row."""
    return as_text(row.text) if row.pair is None else f"{as_text(row.text)}\n{as_text(row.pair)}"


def require_each(rows: Iterable[Row], check: Callable[[Row], None], remedy: str) -> None:
    for row in rows:
        try:
            check(row)
        except BadRow as problem:
            raise UserError(f"{row.where}: {problem}.\n{remedy}") from None


def _require_read_alike(corpora: dict[str, list[Corpus]]) -> None:
    every_corpus = [corpus for split in corpora.values() for corpus in split]
    without_pair = [corpus for corpus in every_corpus if corpus.options.pair is None]
    if 0 < len(without_pair) < len(every_corpus):
        raise UserError(
            f"Some sources have a pair, but {without_pair[0].name} of {without_pair[0].key} has none.\n"
            "Set data.pair, which holds for them all."
        )
    divided = {file for corpus in corpora["train"] if corpus.options.split_column is not None for file in corpus.files}
    for corpus in every_corpus:
        if corpus.options.split_column is None and divided.intersection(corpus.files):
            raise UserError(
                f"{corpus.key} would take every row of a file that data.split_column divides into splits.\n"
                f"Remove the file from {corpus.key}."
            )


def _read_corpus(corpus: Corpus, task: FineTuningTask, tokenizer: Tokenizer, result: LabelledRows) -> list[Row]:
    context = ReadContext(corpus.options, labels_are_text=task == "text_to_text")
    rows = []
    with console.progress_bar(f"Reading {corpus.key}", sum(corpus.sizes)) as bar:
        for row in read_rows(corpus, context, bar):
            if row.label is None:
                raise UserError(f"{row.file} is read without labels.\nSet data.label to the column that has them.")
            if corpus.options.holdout_by == "file":  # By its content, since its path may differ between hosts.
                row = row._replace(group=corpus.snapshots[row.file].digest)
            try:
                rows.append(clean_row(row, task, tokenizer))
            except BadRow as problem:
                context.report_bad_record(row.place, str(problem))
    if not rows:
        raise corpus.empty_error(context.counts["skipped"])
    if corpus.options.split_column is None and corpus.key == "data.train" and "split" in context.detected.names:
        console.warn(f"Every row of {corpus.name} is trained on. To follow its column, set data.split_column=split.")
    result.counts.update({name: context.counts[name] for name in ("skipped", "dropped")})
    result.notes += [note for note in context.notes if note not in result.notes]
    return rows
