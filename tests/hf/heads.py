"""Fine-tuned heads, packed batches for them, and PyTorch's answers for each example alone."""

import jax
import numpy as np
import torch
import transformers

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.spec import HeadSpec
from tests.hf.models import random_model
from tests.support import assert_close

HEADS = {
    "classes": HeadSpec("classification", ("no", "maybe", "yes")),
    "multi-label": HeadSpec("classification", ("red", "green", "blue"), multi_label=True),
    "regression": HeadSpec("regression", ("fitness",)),
    "tags": HeadSpec("tagging", ("B-ANIMAL", "I-ANIMAL", "O")),
}
TEXT_TO_TEXT = HeadSpec("text_to_text", source_prefix="retell: ", max_target_length=7, num_beams=3)
# A row of several examples, a row of one, and an empty row.
_ROWS = [[("A green otter", "a fox."), ("One moth",), ("a",)], [("The restless otter follows a comet.",)], []]
_LENGTH = 48
_TARGETS = 8


def with_head(name, tokenizers, head, **spec_changes):
    """One layer is enough under a head."""
    depth = {"layers": 1, "decoder_layers": 1} if name.startswith("t5") else {"layers": 1}
    return random_model(name, tokenizers, head=head, **depth, **spec_changes)


def auto_class(head):
    return {
        "tagging": transformers.AutoModelForTokenClassification,
        "text_to_text": transformers.AutoModelForSeq2SeqLM,
    }.get(head.task, transformers.AutoModelForSequenceClassification)


def load(folder, head):
    model, report = auto_class(head).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def packed_batch(tokenizer, head):
    names = ("input_ids", "segment_ids", "positions", "token_type_ids")
    batch = {name: np.zeros((len(_ROWS), _LENGTH), np.int32) for name in names}
    batch |= {name: np.zeros((len(_ROWS), _TARGETS), np.int32) for name in ("target_positions", "target_segment_ids")}
    for row, examples in enumerate(_ROWS):
        start = 0
        target = 0
        for number, texts in enumerate(examples, 1):
            encoding = tokenizer.backend.encode(*(text.upper() if tokenizer.residues else text for text in texts))
            values = (encoding.ids, number, np.arange(len(encoding)), encoding.type_ids)
            for name, value in zip(names, values, strict=True):
                batch[name][row, start : start + len(encoding)] = value
            for position in [1, len(encoding) - 1] if head.task == "tagging" else [0]:
                batch["target_positions"][row, target] = start + position
                batch["target_segment_ids"][row, target] = number
                target += 1
            start += len(encoding)
    return batch | {"labels": _random_labels(head, batch["target_segment_ids"] > 0)}


def _random_labels(head, is_target):
    rng = np.random.default_rng(0)
    if head.task == "regression":
        return rng.normal(size=is_target.shape).astype(np.float32)
    if head.multi_label:
        return rng.integers(2, size=(*is_target.shape, len(head.labels))).astype(np.float32)
    return np.where(is_target, rng.integers(len(head.labels), size=is_target.shape), -100).astype(np.int32)


def one_by_one(model, head, batch):
    """Each example, run alone: its targets' logits, and their summed loss as Transformers computes it."""
    for row, segment_ids in enumerate(batch["segment_ids"]):
        for number in range(1, segment_ids.max() + 1):
            columns = np.flatnonzero(segment_ids == number)
            targets = np.flatnonzero(batch["target_segment_ids"][row] == number)
            inputs = {"input_ids": torch.tensor(batch["input_ids"][row, columns]).long()[None]}
            if getattr(model.config, "type_vocab_size", 0) > 1:
                inputs["token_type_ids"] = torch.tensor(batch["token_type_ids"][row, columns]).long()[None]
            labels = torch.tensor(batch["labels"][row, targets])
            labels = labels if labels.is_floating_point() else labels.long()
            if head.task != "tagging":
                output = model(**inputs, labels=labels)
                yield output.logits, output.loss
                continue
            positions = batch["target_positions"][row, targets] - columns[0]
            tags = torch.full((1, len(columns)), -100)
            tags[0, positions] = labels
            output = model(**inputs, labels=tags)
            yield output.logits[0, positions], output.loss * len(targets)


@torch.no_grad()
def their_logits(model, head, batch):
    return torch.cat([logits for logits, _ in one_by_one(model, head, batch)]).numpy()


def assert_same_logits(network, weights, model, batch):
    unlabelled = {name: array for name, array in batch.items() if name != "labels"}
    ours = jax.jit(lambda weights: network.model(weights)(unlabelled, Dropout()))(weights)
    assert ours.dtype == np.float32
    assert np.isfinite(ours).all()
    assert_close(np.asarray(ours)[batch["target_segment_ids"] > 0], their_logits(model, network.spec.head, batch))
