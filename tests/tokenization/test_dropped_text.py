import json

import pytest
import tokenizers as hf_tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.commands.stages.stores import Stores
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer
from tests.support import plan_for, tiny, tiny_arguments, write_lines
from tests.tokenization import scripts


def pipeline(model, pre_tokenizer=None, normalizer=None):
    backend = hf_tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.normalizer = normalizer
    return Tokenizer(backend, {})


def numbered(*tokens):
    return {token: token_id for token_id, token in enumerate(tokens)}


WORDS = models.WordLevel(numbered("<unk>", "Br", "C"), "<unk>")
DROPPING = {
    "BPE without unk": (pipeline(models.BPE(numbered("a", "b", "ab"), [("a", "b")])), "ab xa by 水", 3),
    "missing bytes": (pipeline(models.BPE(numbered("a", "Ã"), []), pre_tokenizers.ByteLevel(False)), "aé a水", 2),
    "missing word ends": (pipeline(models.BPE(numbered("a", "b</w>"), [], end_of_word_suffix="</w>")), "aaba", 2),
    "a regex": (pipeline(WORDS, pre_tokenizers.Split(Regex("Br|C"), "removed", invert=True)), "CBr r[C]", 3),
    "stripped marks": (pipeline(WORDS, normalizer=normalizers.BertNormalizer()), "é ที่นี่\x07", 5),
    "nothing": (pipeline(models.BPE(numbered("<unk>", "a"), [], unk_token="<unk>")), "a xyz", 0),
}


@pytest.mark.parametrize("name", DROPPING)
def test_characters_that_leave_no_token_are_counted(name):
    tokenizer, text, dropped = DROPPING[name]
    assert tokenizer.count_dropped([text, text]) == 2 * dropped


@pytest.mark.parametrize("arch", ["bert", "roberta", "t5"])
def test_a_trained_tokenizer_drops_nothing(tokenizers, arch):
    assert tokenizers[arch].count_dropped(scripts.texts()) == 0


def test_dropped_text_is_reported_also_from_a_store_that_did_not_count_it(tmp_path, command, monkeypatch):
    (tmp_path / "vocab.json").write_text(json.dumps(numbered("<s>", "<pad>", "</s>", "<unk>", "<mask>", "C", "O")))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    corpus = write_lines(tmp_path / "a.txt", ["CC(O)CCO", "OCC=COC#"])
    overrides = [f"tokenizer.source={tmp_path}/vocab.json", f"data.cache_dir={tmp_path}/cache", "data.holdout=0"]

    def assert_reported():
        printed = command("prepare", *tiny_arguments(corpus, tmp_path / "run", *overrides))
        assert "25.00% of the characters dropped" in printed.out
        assert "drops 25.0% of the characters of data.train" in printed.err

    assert_reported()
    open_store = Stores.open

    def open_as_first_released(stores, split):
        store = open_store(stores, split)
        del store.counts["characters"], store.counts["dropped_characters"]
        return store

    monkeypatch.setattr(Stores, "open", open_as_first_released)
    assert_reported()


def test_an_unknown_token_of_any_spelling_is_counted(tmp_path):
    model = models.WordLevel(numbered("OOV", "<pad>", "<mask>", "a", "b"), "OOV")
    pipeline(model, pre_tokenizers.WhitespaceSplit()).backend.save(str(tmp_path / "tokenizer.json"))
    corpus = write_lines(tmp_path / "a.txt", ["a x b y"])
    plan = plan_for(tiny(corpus, tmp_path / "run", f"tokenizer.source={tmp_path}/tokenizer.json"))
    assert plan.dataset.train.store.counts["unknown_tokens"] == 2


def test_text_that_a_tokenizer_cannot_encode_is_refused(tmp_path):
    pieces = [(piece, -1.0) for piece in ("<pad>", "<mask>", "a", "b")]
    pipeline(models.Unigram(pieces)).backend.save(str(tmp_path / "tokenizer.json"))
    corpus = write_lines(tmp_path / "a.txt", ["abc"])
    assert load_tokenizer(str(tmp_path)).encode(["ab"]) == [[2, 3]]
    with pytest.raises(UserError, match="no unknown token"):
        next(mlm_tpu.batches(tiny(corpus, tmp_path / "run", f"tokenizer.source={tmp_path}")))
