"""Files for each kind of evaluation, and their scores in plain PyTorch."""

import csv
import json
import random

import jax
import torch

from mlm_tpu.config.schema import MeshConfig
from mlm_tpu.distributed.mesh import Placement, create_mesh
from mlm_tpu.tokenization.loading import load_tokenizer
from tests.hf.models import random_model

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"


def protein(length, seed=0):
    return "".join(random.Random(seed).choices(AMINO_ACIDS, k=length))


def protein_model():
    return random_model("esm", {"esm": load_tokenizer("protein")})


def placement():
    return Placement(create_mesh(jax.devices(), MeshConfig()))


def write_table(path, header, rows):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([header.split(","), *rows])
    return str(path)


def override(*entries):
    return f"evaluations={json.dumps(entries)}"


@torch.no_grad()
def embeddings(model, tokenizer, texts):
    """Of texts of one length."""
    ids = torch.tensor(tokenizer(texts).input_ids)
    return model.base_model(ids).last_hidden_state[:, 1:-1].mean(1).double().numpy()


@torch.no_grad()
def pseudo_log_likelihoods(model, tokenizer, texts):
    """Of texts of one length."""
    ids = torch.tensor(tokenizer(texts).input_ids)
    totals = torch.zeros(len(texts))
    for position in range(1, ids.shape[1] - 1):
        masked = ids.clone()
        masked[:, position] = tokenizer.mask_token_id
        totals -= torch.nn.functional.cross_entropy(
            model(masked).logits[:, position], ids[:, position], reduction="none"
        )
    return totals.tolist()


@torch.no_grad()
def masked_marginal(model, tokenizer, wild_type, variant, offset=0):
    score = 0
    for substitution in variant.split(":"):
        position = int(substitution[1:-1]) - offset
        ids = torch.tensor([tokenizer(wild_type).input_ids])
        ids[0, position] = tokenizer.mask_token_id
        logits = model(ids).logits[0, position]
        wild, mutant = tokenizer.convert_tokens_to_ids([substitution[0], substitution[-1]])
        score += (logits[mutant] - logits[wild]).item()
    return score
