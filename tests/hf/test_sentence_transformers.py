"""An export that Sentence Transformers loads gives the vectors of `embed`."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from upath import UPath

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.hf.sentence_modules import require_same_embeddings
from tests.hf.cards import run_example
from tests.hf.heads import HEADS
from tests.hf.models import export, random_model
from tests.support import assert_close, contents

# The batch has padding, and an unknown token.
TEXTS = ["The green otter paints a fox.", " One moth ", "a ☃"]
PROTEINS = ["MKTAYIAKQR", "GAV", "MJK"]
ROUNDING = 1e-5


def assert_same_vectors(model, source, texts, pooling):
    ours = mlm_tpu.load_model(source).embed(texts, pooling=pooling, overlong="truncate")
    assert_close(model.encode(texts), ours, ROUNDING)


@pytest.mark.slow
def test_an_uploaded_run_gives_its_mean_also_of_a_truncated_text(finished, hub, command):
    command("export", finished(), "hf://ada/otter", "--sentence-transformers")
    card = ModelCard(hub.models["ada/otter"].files["README.md"].decode())
    assert (card.data.library_name, card.data.pipeline_tag) == ("sentence-transformers", "sentence-similarity")
    assert_same_vectors(run_example(card.text)["model"], finished(), [*TEXTS, "green otter " * 70], "mean")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head", "pooling"),
    [
        ("modernbert short", "pretraining", "mean"),
        ("esm", "pretraining", "mean"),
        ("t5 1.1", "pretraining", "mean"),
        ("roberta", HEADS["classes"], "mean"),
        ("bert", HEADS["classes"], "cls"),
    ],
)
def test_each_architecture_gives_our_vectors(name, head, pooling, tokenizers, tmp_path):
    network, weights, tokenizer = random_model(name, tokenizers, head=head)
    plain = export(tmp_path / "plain", network.spec, weights, tokenizer)
    folder = export(tmp_path / "hf", network.spec, weights, tokenizer, pooling=pooling)
    model = run_example((folder / "README.md").read_text(), folder)["model"]
    assert_same_vectors(model, plain, PROTEINS if tokenizer.residues else TEXTS, pooling)


def test_a_bucket_gets_the_modules_too(tokenizers, tmp_path):
    network, weights, tokenizer = random_model("bert", tokenizers)
    targets = (tmp_path / "hf", UPath(f"memory://{tmp_path.name}/hf"))
    local, remote = (contents(export(target, network.spec, weights, tokenizer, pooling="mean")) for target in targets)
    assert "2_Pooling/config.json" in remote
    assert remote == local


@pytest.mark.parametrize(
    ("name", "changes", "pooling", "cause"),
    [
        ("t5 1.0", {}, "cls", "no token such as"),
        ("roberta", {"head": HEADS["tags"]}, "mean", "a space before each text"),
        ("bert", {"block": SimpleNamespace(name="MyBlock")}, "mean", "your own class, MyBlock"),
    ],
)
def test_a_model_whose_vectors_would_differ_is_refused(name, changes, pooling, cause, tokenizers):
    network, _, tokenizer = random_model(name, tokenizers)
    with pytest.raises(UserError, match=cause):
        require_same_embeddings(replace(network.spec, **changes), tokenizer, pooling)
