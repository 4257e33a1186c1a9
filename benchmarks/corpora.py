"""Where the benchmarks find their data. docs/performance.md names the publishers."""

import os
from pathlib import Path

FOLDER = Path(os.environ.get("MLM_TPU_DATA", Path(__file__).parents[2] / "shared" / "data"))
BERT_TOKENIZER, T5_TOKENIZER = "google-bert/bert-base-uncased", "google-t5/t5-small"


def corpus(name: str) -> Path:
    if not (FOLDER / name).exists():
        raise SystemExit(f"{FOLDER / name} is missing.\nSet MLM_TPU_DATA to a folder that holds {name}.")
    return FOLDER / name


def wikitext(split: str = "train") -> Path:
    return corpus(f"text/wikitext-2/{split}.txt")
