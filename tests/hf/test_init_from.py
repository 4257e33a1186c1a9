"""What a run takes from `model.init_from` besides its weights: its vocabulary and its config."""

import json
import shutil

import pytest
import transformers

import mlm_tpu
from mlm_tpu import UserError
from tests.support import ONE_BUCKET, plan_for, tiny, write_lines

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", "The", "the", "a", "otter", "fox", "green", "."]
UNUSED_FIELDS = {"classifier_pooling": "mean", "classifier_dropout": 0.2, "our_own_note": [1, 2]}


@pytest.fixture
def given(tmp_path):
    """A ModernBERT with a cased vocabulary, and two rows to spare."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    config = transformers.ModernBertConfig(vocab_size=len(TOKENS) + 2, **sizes, **ids, **UNUSED_FIELDS)
    folder = write_lines(tmp_path / "given" / "vocab.txt", TOKENS).parent
    transformers.BertTokenizer.from_pretrained(folder, do_lower_case=False).save_pretrained(folder)
    transformers.ModernBertForMaskedLM(config).save_pretrained(folder)
    return folder


def plan_with(tokens, given, corpus, *overrides):
    file = write_lines(given.parent / "other" / "vocab.txt", tokens)
    return plan_for(
        tiny(corpus, given.parent / "run", f"model.init_from={given}", f"tokenizer.source={file}", *overrides)
    )


@pytest.mark.parametrize(
    "tokens",
    [
        [*TOKENS[:9], "fox", "otter", *TOKENS[11:]],
        [*TOKENS[:9], "moth", *TOKENS[10:]],
        [*TOKENS[:7], *TOKENS[8:]],
        [*TOKENS[:3], "[MASK]", "[SEP]", *TOKENS[5:]],
    ],
    ids=["swapped", "replaced", "shifted", "special"],
)
def test_another_vocabulary_that_fits_is_refused_unless_it_is_matched_by_name(given, corpus, tokens):
    with pytest.raises(UserError, match=r"not the vocabulary of model.init_from.*\n.*resize_vocab"):
        plan_with(tokens, given, corpus)
    assert plan_with(tokens, given, corpus, "model.resize_vocab=true").spec.vocab_size == len(tokens)


@pytest.mark.parametrize("tokens", [TOKENS, [*TOKENS, "moth"], [*TOKENS[:5], "moth", *TOKENS[6:]]])
def test_the_models_own_vocabulary_passes_also_with_new_tokens_in_free_rows(given, corpus, tokens, capsys):
    assert plan_with(tokens, given, corpus).spec.vocab_size == len(TOKENS) + 2
    assert "Warning" not in capsys.readouterr().err


def test_other_casing_and_a_model_without_a_tokenizer_are_warned_of(given, corpus, capsys):
    plan_with(TOKENS, given, corpus, "tokenizer.lowercase=true")
    assert "splits text otherwise" in capsys.readouterr().err
    for file in [*given.glob("tokenizer*"), given / "vocab.txt"]:
        file.unlink()
    plan_with(TOKENS, given, corpus)
    assert "cannot be checked" in capsys.readouterr().err


@pytest.mark.slow
def test_an_export_keeps_unused_config_fields_once_the_original_is_gone(given, corpus, tmp_path, command):
    def train(steps):
        mlm_tpu.train(tiny(corpus, tmp_path / "run", f"model.init_from={given}", ONE_BUCKET, f"train.steps={steps}"))

    def assert_kept(folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        assert {key: getattr(config, key) for key in UNUSED_FIELDS} == UNUSED_FIELDS

    train(1)
    assert_kept(tmp_path / "run" / "hf")

    # A run of an earlier release has no copy of the fields, so they are read from the original.
    earlier = shutil.copytree(tmp_path / "run", tmp_path / "earlier")
    manifest = json.loads((earlier / "run.json").read_text())
    del manifest["hf_config"]
    (earlier / "run.json").write_text(json.dumps(manifest))
    command("export", earlier, tmp_path / "from-earlier")
    assert_kept(tmp_path / "from-earlier")

    shutil.rmtree(given)
    assert "get their defaults" in command("export", earlier, tmp_path / "lossy").err
    train(2)
    assert_kept(tmp_path / "run" / "hf")
    command("export", tmp_path / "run", tmp_path / "again")
    assert_kept(tmp_path / "again")
