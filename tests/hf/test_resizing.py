import numpy as np
import pytest
import torch

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.tokenization import training
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tokenization.training import TokenizerRecipe
from tests.hf import pytorch
from tests.hf.models import export, random_model
from tests.support import assert_close, plan_for, sentences, tiny, write_lines


@pytest.mark.parametrize("name", ["roberta", "esm"])
@pytest.mark.slow
def test_known_tokens_keep_their_logits_and_a_new_one_starts_from_its_pieces(name, tokenizers, tmp_path):
    network, weights, known = random_model(name, tokenizers)
    before = pytorch.load(export(tmp_path / "old", network.spec, weights, known))
    # Other ids for every token, other special tokens, and another id for padding.
    lines = sentences(100) + ["a zebrafish"] * 99
    training.train(lines, TokenizerRecipe("bert", "bpe", 500)).save(tmp_path / "tokenizer")
    new, corpus = Tokenizer.open(tmp_path / "tokenizer"), write_lines(tmp_path / "a.txt", lines)
    overrides = f"model.init_from={tmp_path}/old", f"tokenizer.source={tmp_path}/tokenizer", "train.steps=1"
    with pytest.raises(UserError, match=f"resize_vocab=true to add {new.size - known.size} rows"):
        plan_for(tiny(corpus, tmp_path / "run", *overrides))
    mlm_tpu.train(tiny(corpus, tmp_path / "run", *overrides, "model.resize_vocab=true", "optimizer.lr=0"))
    after = pytorch.load(tmp_path / "run" / "hf")

    shared = sorted(known.vocabulary.keys() & new.vocabulary.keys())
    old_logits, new_logits = (
        model(
            torch.tensor(
                [[t.special_token_id("cls_token"), *map(t.vocabulary.get, "otter"), t.special_token_id("mask_token")]]
            )
        )
        .logits[0, :, [t.vocabulary[token] for token in shared]]
        .detach()
        for model, t in ((before, known), (after, new))
    )
    assert_close(new_logits, old_logits, 1e-5)
    old_rows, new_rows = (model.get_input_embeddings().weight.detach().numpy() for model in (before, after))
    expected = old_rows[known.encode([" zebrafish"])[0]].mean(axis=0)
    np.testing.assert_allclose(new_rows[new.vocabulary["Ġzebrafish"]], expected, atol=0.01)
