"""Three evaluations in plain PyTorch, with no code of ours. It prints one score: KIND MODEL FILE [FASTA]."""

import csv
import sys
from pathlib import Path

import torch
from scipy.stats import spearmanr
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

BATCH_SIZE = 32
Rows = list[dict[str, str]]


def minimal_pairs(name: str, rows: Rows) -> float:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32)

    def pseudo_log_likelihood(text: str) -> float:
        ids = torch.tensor(tokenizer(text).input_ids)
        positions = torch.arange(1, len(ids) - 1)
        masked = torch.where(positions[:, None] == torch.arange(len(ids)), tokenizer.mask_token_id, ids)
        logits = model(masked).logits[positions - 1, positions]
        return logits.log_softmax(-1)[positions - 1, ids[positions]].sum().item()

    return sum(pseudo_log_likelihood(row["text"]) > pseudo_log_likelihood(row["pair"]) for row in rows) / len(rows)


def similarity(name: str, rows: Rows) -> float:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name, dtype=torch.float32)

    def embed(texts: list[str]) -> torch.Tensor:
        batch = tokenizer(texts, padding=True, return_special_tokens_mask=True, return_tensors="pt")
        is_text = 1 - batch.pop("special_tokens_mask")[..., None]
        return (model(**batch).last_hidden_state * is_text).sum(1) / is_text.sum(1)

    cosines = []
    for start in range(0, len(rows), BATCH_SIZE):
        batch = rows[start : start + BATCH_SIZE]
        first = embed([row["text"] for row in batch])
        second = embed([row["pair"] for row in batch])
        cosines += torch.cosine_similarity(first, second).tolist()
    return spearmanr(cosines, [float(row["label"]) for row in rows]).statistic


def variants(name: str, rows: Rows, fasta: str) -> float:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32)
    wild_type = "".join(Path(fasta).read_text().splitlines()[1:])

    logits = {}
    for position in {int(row["text"][1:-1]) for row in rows}:
        ids = torch.tensor([tokenizer(wild_type).input_ids])
        ids[0, position] = tokenizer.mask_token_id
        logits[position] = model(ids).logits[0, position]

    scores = []
    for row in rows:
        variant = row["text"]
        wild, mutant = logits[int(variant[1:-1])][tokenizer.convert_tokens_to_ids([variant[0], variant[-1]])]
        scores.append((mutant - wild).item())
    return spearmanr(scores, [float(row["label"]) for row in rows]).statistic


if __name__ == "__main__":
    kind, model_name, file, *others = sys.argv[1:]
    evaluate = {"minimal_pairs": minimal_pairs, "similarity": similarity, "variants": variants}[kind]
    with open(file, newline="", encoding="utf-8") as stream, torch.no_grad():
        print(evaluate(model_name, list(csv.DictReader(stream)), *others))
