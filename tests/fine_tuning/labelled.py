"""Small labelled data sets in the made-up language, whose labels a model can learn only from its input."""

import json
import random
from itertools import pairwise

import mlm_tpu
from tests.support import sentences, write_lines

ANIMALS = ("otter", "moth")
PEOPLE = ("cartographer", "violinist", "librarian")
# By the name of a data set: its task, the architecture that it is tried on, and its other settings.
CASES = {
    "pairs": ("classification", "bert", ["data.pair=second", "optimizer.lr=4e-3"]),
    "several labels": ("classification", "modernbert", []),
    "numbers": ("regression", "esm", []),
    "tags": ("tagging", "megatron-bert", []),
    "texts": ("text_to_text", "t5", ["objective.source_prefix=a ", "batch.max_target_length=12"]),
}


def _kind(noun):
    return "animal" if noun in ANIMALS else "person" if noun in PEOPLE else "thing"


def _row(case, words, other_words):
    text = " ".join(words)
    if case == "pairs":  # Only the second text tells.
        return {"text": " ".join(other_words[:3]), "second": " ".join(words[:4]), "label": _kind(words[2])}
    if case == "several labels":
        return {"text": text, "label": sorted({"otter", "paints", "green"}.intersection(words))}
    if case == "numbers":
        return {"text": text, "label": {"animal": -1, "thing": 0.25, "person": 1}[_kind(words[2])] + len(words) / 20}
    if case == "tags":
        return {"text": words, "label": ["O", f"B-{_kind(words[2])}", f"I-{_kind(words[2])}", *"O" * (len(words) - 3)]}
    return {"text": text, "label": [f"{words[2]} {words[0]}", words[2]]}


def rows(case, count, seed):
    rng = random.Random(seed)
    texts = [text.split()[: rng.randint(4, 6)] for text in sentences(count + 1, seed)]
    return [_row(case, words, other_words) for words, other_words in pairwise(texts)]


def write_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))


def arguments(case, model, data, output, *overrides):
    """For a run on the files train.jsonl and validation.jsonl of the folder `data`."""
    task, _, own = CASES[case]
    return [
        "finetune",
        f"output_dir={output}",
        f"model={{init_from: {model}, dropout: 0.02}}",
        f"objective.name={task}",
        f"data={{train: {data}/train.jsonl, validation: {data}/validation.jsonl, column: text, label: label}}",
        "batch={buckets: [64], tokens: 384}",
        "optimizer.lr=1e-2",
        "train={steps: 120, log_every: 1, eval_every: 60}",
        *own,
        *overrides,
    ]


def config(*given):
    preset, *overrides = arguments(*given)
    return mlm_tpu.load_config(preset, overrides)
