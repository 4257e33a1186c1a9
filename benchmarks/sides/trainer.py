"""Fine-tuning with Transformers' Trainer, as its example scripts do. It shares no code with mlm_tpu.

Run as a program, it trains on the JSON of a `Recipe`, and prints the test score.
"""

import csv
import json
import sys
import tempfile
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import seqeval.metrics
import transformers

_IGNORED = -100


@dataclass(frozen=True)
class Recipe:
    task: str  # "classification" or "tagging"
    model: str
    train: str
    test: str
    seed: int
    lr: float = 2e-4
    epochs: int = 3
    examples_per_step: int = 32
    warmup_share: float = 0.06
    weight_decay: float = 0.01


def read_examples(task: str, path: str) -> list[tuple[Any, Any]]:
    """Each text with its class, or each sentence's words with their tags."""
    if task == "classification":
        with open(path, newline="", encoding="utf-8") as file:
            return [(text.strip(), label) for text, label in list(csv.reader(file))[1:]]
    lines = [line.split() for line in Path(path).read_text(encoding="utf-8").split("\n")]
    sentences = [list(words) for has_word, words in groupby(lines, bool) if has_word]
    return [([word for word, _ in sentence], [tag for _, tag in sentence]) for sentence in sentences]


def fine_tune(recipe: Recipe, folder: str) -> None:
    examples = read_examples(recipe.task, recipe.train)
    names = sorted({name for _, label in examples for name in np.atleast_1d(label).tolist()})
    transformers.set_seed(recipe.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model)
    model = _auto_class(recipe.task).from_pretrained(
        recipe.model, id2label=dict(enumerate(names)), label2id={name: index for index, name in enumerate(names)}
    )
    arguments = transformers.TrainingArguments(
        folder,
        learning_rate=recipe.lr,
        num_train_epochs=recipe.epochs,
        per_device_train_batch_size=recipe.examples_per_step,
        warmup_steps=recipe.warmup_share,
        weight_decay=recipe.weight_decay,
        seed=recipe.seed,
        train_sampling_strategy="group_by_length",  # Without it, most of its time would go to padding.
        save_strategy="no",
        disable_tqdm=True,
    )
    features = _encode(recipe, examples, tokenizer, model)
    trainer = transformers.Trainer(model, arguments, _collator(recipe, tokenizer), features, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


def score(recipe: Recipe, folder: str) -> float:
    """The test accuracy, or entity F1, of the model in a folder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = _auto_class(recipe.task).from_pretrained(folder)
    features = _encode(recipe, read_examples(recipe.task, recipe.test), tokenizer, model)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(scratch, disable_tqdm=True)
        logits, labels, _ = transformers.Trainer(model, arguments, _collator(recipe, tokenizer)).predict(features)
    predictions = logits.argmax(axis=-1)
    if recipe.task == "classification":
        return float((predictions == labels).mean())

    def as_tags(ids: np.ndarray) -> list[list[str]]:
        return [
            [model.config.id2label[tag] for tag in row[row_labels != _IGNORED]]
            for row, row_labels in zip(ids, labels, strict=True)
        ]

    return float(seqeval.metrics.f1_score(as_tags(labels), as_tags(predictions)))


def _encode(recipe: Recipe, examples: list[tuple[Any, Any]], tokenizer: Any, model: Any) -> list[dict[str, Any]]:
    ids = model.config.label2id
    if recipe.task == "classification":
        return [{**tokenizer(text), "labels": ids[label]} for text, label in examples]
    return [_encode_sentence(words, [ids[tag] for tag in tags], tokenizer) for words, tags in examples]


def _encode_sentence(words: list[str], tags: list[int], tokenizer: Any) -> dict[str, Any]:
    words = [word if tokenizer.tokenize(word) else tokenizer.unk_token for word in words]  # so that each is scored
    encoded = tokenizer(words, is_split_into_words=True)
    labels = [_IGNORED] * len(encoded.input_ids)
    for word, tag in enumerate(tags):
        labels[encoded.word_to_tokens(word).start] = tag
    return {**encoded, "labels": labels}


def _auto_class(task: str) -> Any:
    if task == "tagging":
        return transformers.AutoModelForTokenClassification
    return transformers.AutoModelForSequenceClassification


def _collator(recipe: Recipe, tokenizer: Any) -> Any:
    if recipe.task == "tagging":
        return transformers.DataCollatorForTokenClassification(tokenizer)
    return transformers.DataCollatorWithPadding(tokenizer)


if __name__ == "__main__":
    given = Recipe(**json.loads(sys.argv[1]))
    with tempfile.TemporaryDirectory() as output:
        fine_tune(given, output)
        print(json.dumps(score(given, output)))
