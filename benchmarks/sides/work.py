"""What every side is given. This needs only NumPy, since Transformers Flax has an environment of its own."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

LENGTH = 512
T5_RAW_LENGTH = 568  # becomes 512 inputs and 114 targets


@dataclass(frozen=True)
class Work:
    folder: str  # holds config.yaml, tokenizer/ and records.npz
    arch: str
    sizes: dict[str, int]
    tokens: int
    steps: int
    precision: str
    variant: str = ""

    def records(self) -> list[np.ndarray]:
        stored = np.load(Path(self.folder) / "records.npz")
        return np.split(stored["tokens"], np.cumsum(stored["lengths"])[:-1])

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(f"{self.folder}/tokenizer")

    def transformers_config(self, vocab_size: int) -> Any:
        from transformers import BertConfig, T5Config

        layers, width, heads, ffn = (self.sizes[name] for name in ("layers", "width", "heads", "ffn"))
        if self.arch == "t5":
            sizes = {"d_model": width, "d_kv": width // heads, "d_ff": ffn, "num_layers": layers, "num_heads": heads}
            return T5Config(vocab_size=vocab_size, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
        sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
        dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return BertConfig(vocab_size=vocab_size, **sizes, intermediate_size=ffn, **dropouts)


def collator(work: Work, tokenizer: Any, pad_to: int | None = None) -> Callable[[list[np.ndarray]], dict[str, Any]]:
    """Rows as Transformers' users make them: by its own collator for BERT, and one record at a time for T5."""
    from transformers import DataCollatorForLanguageModeling

    masker = work.arch == "t5" or DataCollatorForLanguageModeling(
        tokenizer, pad_to_multiple_of=pad_to, return_tensors="np"
    )
    first, last, rng = tokenizer.cls_token_id, tokenizer.sep_token_id, np.random.default_rng(0)
    sentinels = tokenizer.convert_tokens_to_ids([f"<extra_id_{n}>" for n in range(100)]) if work.arch == "t5" else []

    def mask(records: list[np.ndarray]) -> dict[str, Any]:
        return dict(masker([{"input_ids": [first, *record.tolist(), last]} for record in records]))

    def corrupt(records: list[np.ndarray]) -> dict[str, Any]:
        inputs, labels = zip(*(_spans(r, sentinels, tokenizer.eos_token_id, rng) for r in records), strict=True)
        ids = _padded(inputs, -1)
        return {"input_ids": np.maximum(ids, 0), "attention_mask": (ids >= 0) * 1, "labels": _padded(labels, -100)}

    return corrupt if work.arch == "t5" else mask


def _spans(record: np.ndarray, sentinels: list[int], eos: int, rng: np.random.Generator) -> tuple[list[int], list[int]]:
    noise = max(round(0.15 * len(record)), 1)
    spans = max(round(noise / 3), 1)
    cuts = np.sort(rng.choice(np.arange(1, noise), spans - 1, replace=False))
    gaps = np.sort(rng.choice(len(record) - noise + 1, spans, replace=False))
    inputs, labels, end = [], [], 0
    for sentinel, start, stop in zip(sentinels, gaps + [0, *cuts], gaps + [*cuts, noise], strict=False):  # noqa: RUF005
        inputs += [*record[end:start], sentinel]
        labels += [sentinel, *record[start:stop]]
        end = stop
    return [*inputs, *record[end:], eos], [*labels, eos]


def _padded(rows: tuple[list[int], ...], padding: int) -> np.ndarray:
    return np.array([row + [padding] * (max(map(len, rows)) - len(row)) for row in rows], np.int64)


def serve(side: Callable[[Work], dict[str, float]]) -> None:
    print(json.dumps(side(Work(**json.loads(sys.argv[1])))))
