"""The stage that makes a fine-tuning run's splits: it settles the classes and the head, and encodes every row."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from mlm_tpu import console
from mlm_tpu.architectures import FineTuningTask
from mlm_tpu.commands.stages.inputs import RunInputs
from mlm_tpu.commands.stages.labelled_rows import (
    LabelledRows,
    deduplicate,
    hold_out,
    input_text,
    read_labelled_rows,
    require_each,
)
from mlm_tpu.errors import UserError
from mlm_tpu.models.spec import HeadSpec
from mlm_tpu.readers.rows import Row
from mlm_tpu.tasks.classification import Classification, MultiLabelClassification, Regression
from mlm_tpu.tasks.labelled import LabelledExamples, LabelledTask
from mlm_tpu.tasks.labels import Classes, labels_of, require_one_label
from mlm_tpu.tasks.tagging import Tagging
from mlm_tpu.tasks.text_to_text import TextToText


@dataclass(frozen=True)
class LabelledSplit:
    name: str
    head: HeadSpec
    task: LabelledTask
    examples: LabelledExamples
    row_count: int
    rows: list[Row]  # to score predictions against. The training split keeps none.

    @property
    def source_names(self) -> list[str]:
        """Its sources are read as one."""
        return [self.name]


@dataclass(frozen=True)
class LabelledDataset:
    splits: dict[str, LabelledSplit]  # "train", and the others that there are
    counts: Counter[str]  # those of `LabelledRows`
    notes: list[str]
    leaked: dict[str, int]  # the rows of each other split whose text is trained on too

    @property
    def train(self) -> LabelledSplit:
        return self.splits["train"]


def prepare_labelled_dataset(inputs: RunInputs) -> LabelledDataset:
    config = inputs.config
    task_name = cast(FineTuningTask, config.objective.name)
    rows = read_labelled_rows(inputs.sources.corpora, task_name, inputs.tokenizer)
    head, task = _make_head_and_task(inputs, task_name, rows)  # before the holdout, which may take all of a rare class
    head = _with_inputs(head, inputs, rows)
    deduplicate(rows, only_count=not config.data.deduplicate)
    hold_out(rows, config.data.holdout)

    splits = {}
    for name, its_rows in rows.splits.items():
        with console.progress_bar(f"Tokenizing the {name} split"):
            examples = task.encode(its_rows)
        splits[name] = LabelledSplit(name, head, task, examples, len(its_rows), [] if name == "train" else its_rows)

    trained_texts = set(map(input_text, rows.splits["train"]))
    leaked = {name: sum(input_text(row) in trained_texts for row in split.rows) for name, split in splits.items()}
    return LabelledDataset(splits, rows.counts, rows.notes, leaked)


def _make_head_and_task(inputs: RunInputs, name: FineTuningTask, rows: LabelledRows) -> tuple[HeadSpec, LabelledTask]:
    config = inputs.config
    tokenizer = inputs.tokenizer
    max_length = config.batch.max_length
    earlier = earlier_head(inputs, name)

    if name == "text_to_text":
        prefix = earlier.source_prefix if config.objective.source_prefix is None else config.objective.source_prefix
        max_target_length = config.batch.max_target_length
        head = HeadSpec(
            name, source_prefix=prefix, max_target_length=max_target_length, num_beams=config.objective.num_beams
        )
        return head, TextToText(tokenizer, prefix, max_length, max_target_length)
    if name == "regression":
        return HeadSpec(name, earlier.labels or ("score",)), Regression(tokenizer, max_length)

    classes = _choose_classes(inputs, earlier, rows)
    if name == "tagging":
        return HeadSpec(name, classes.names), Tagging(tokenizer, classes, max_length)
    has_lists = any(isinstance(row.label, list) for row in rows.splits["train"])
    multi_label = earlier.multi_label if inputs.resumed else has_lists
    if multi_label:
        _refuse_tags(rows.splits["train"])
    else:
        for split in rows.splits.values():
            require_each(split, require_one_label, "Keep one, since the model is trained to give one class.")
    task = MultiLabelClassification if multi_label else Classification
    return HeadSpec(name, classes.names, multi_label), task(tokenizer, classes, max_length)


def _refuse_tags(rows: list[Row]) -> None:
    """Tags repeat within a sentence, and the classes of a text do not."""
    with_repeats = [row for row in rows if len(set(labels_of(row))) < len(labels_of(row))]
    if 2 * len(with_repeats) > len(rows):
        raise UserError(
            f"{with_repeats[0].where}: the labels repeat, as in most rows, so they look like a tag for each word.\n"
            "Set objective.name=tagging. For classification, name each class of a row once."
        )


def _with_inputs(head: HeadSpec, inputs: RunInputs, rows: LabelledRows) -> HeadSpec:
    """A resumed run's head keeps what it was trained on, even if it is evaluated on something else."""
    if inputs.resumed:
        earlier = earlier_head(inputs, head.task)
        return replace(head, takes_pairs=earlier.takes_pairs, max_length=earlier.max_length)
    has_pair = {row.pair is not None for row in rows.splits["train"]}
    takes_pairs = has_pair.pop() if len(has_pair) == 1 else None
    return replace(head, takes_pairs=takes_pairs, max_length=inputs.config.batch.max_length)


def earlier_head(inputs: RunInputs, name: FineTuningTask) -> HeadSpec:
    """That of the resumed run, or of `model.init_from` if it has one for this task. Otherwise one without labels."""
    model = inputs.resumed or inputs.pretrained
    head = model.spec.head if model else None
    return head if isinstance(head, HeadSpec) and head.task == name else HeadSpec(name)


def _choose_classes(inputs: RunInputs, earlier: HeadSpec, rows: LabelledRows) -> Classes:
    configured = inputs.config.objective.labels
    classes = Classes.choose(rows.splits["train"], earlier.labels if inputs.resumed else configured, earlier.labels)
    if configured:
        missing_from = "objective.labels"
        remedy = "Fix the row, or add the label to objective.labels."
    else:
        missing_from = "the run's model" if inputs.resumed else "the training data"
        remedy = "Fix the row, add training rows with that label, or name every label in objective.labels."
    for split in rows.splits.values():
        require_each(split, partial(classes.require_known, missing_from=missing_from), remedy)
    return classes
