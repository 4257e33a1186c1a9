import random
from dataclasses import replace

import numpy as np
import pytest
import tokenizers as library
from hypothesis import given
from hypothesis import strategies as st

from mlm_tpu import UserError
from mlm_tpu.cache import Cache
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.tokenization import training
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.training import TokenizerRecipe, sample
from tests.support import on_hub, sentences, write_lines

SPELLS_CONTROL = "a <pad> b</s> <s> [MASK] [SEP] <mask> <extra_id_0> <0x41>"
KINDS = ["bpe", "wordpiece", "unigram"]
HUB = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small", "FacebookAI/xlm-roberta-base"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("arch", ["bert", "roberta", "t5"])
def test_corpus_text_stays_text(arch, kind):
    tokenizer = training.train([SPELLS_CONTROL] * 50, TokenizerRecipe(arch, kind, 400, extra_ids=3))
    [ids] = tokenizer.encode([SPELLS_CONTROL])
    assert tokenizer.is_text_token[ids].all()
    assert tokenizer.decode(ids).replace(" ", "") == SPELLS_CONTROL.replace(" ", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*HUB, "answerdotai/ModernBERT-base"])
def test_a_hub_tokenizer_keeps_its_ids_and_keeps_text_as_text(name, tmp_path):
    from transformers import AutoTokenizer

    tokenizer, theirs = load_tokenizer(on_hub(name)), AutoTokenizer.from_pretrained(name)
    assert set(tokenizer.encode([SPELLS_CONTROL])[0]) & set(theirs.all_special_ids) <= {theirs.unk_token_id}
    tokenizer.save(tmp_path)
    lines, (before, after) = [*sentences(5), "Naïve  東京     ☃ ﬁne"], tokenizer.template_ids
    expected = theirs(lines)["input_ids"]
    assert [before + ids + after for ids in tokenizer.encode(lines)] == expected
    assert AutoTokenizer.from_pretrained(tmp_path)(lines)["input_ids"] == expected
    assert tokenizer.size == len(theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_training_gives_the_same_tokenizer_every_time(kind):
    trained = [training.train(sentences(300), TokenizerRecipe("bert", kind, 320)) for _ in range(3)]
    assert len({tokenizer.backend.to_str() for tokenizer in trained}) == 1
    assert trained[0].size <= 320


@pytest.mark.parametrize("arch", ["roberta", "t5"])
def test_bpe_and_unigram_lose_nothing_of_a_script_that_they_have_not_seen(arch, tokenizers):
    text = "Naïve  東京, ☃ and ﬁ"
    assert tokenizers[arch].decode(tokenizers[arch].encode([text])[0]) == text


@pytest.mark.parametrize("kind", KINDS)
def test_case_is_kept_unless_asked(kind):
    kept, lowered = (training.train(sentences(50), TokenizerRecipe("bert", kind, 320, flag)) for flag in (False, True))
    assert kept.encode(["The otter"]) != kept.encode(["the otter"])
    assert lowered.encode(["The otter"]) == lowered.encode(["the otter"])


@pytest.mark.parametrize("kind", KINDS)
def test_unbroken_sequences_are_learnt_from_a_bounded_sample_of_short_words(kind):
    chromosome = "".join(random.Random(0).choices("ACGT", k=300_000))
    passages = sample([chromosome], 20_000)
    words = " ".join(passages).split()
    assert (sum(map(len, words)), max(map(len, words))) == (20_000, 64)
    assert max(chromosome.index(word) for word in words) > 200_000
    tokenizer = training.train(passages, TokenizerRecipe("bert", kind, 320))
    assert tokenizer.decode(tokenizer.encode([chromosome[:500]])[0]).replace(" ", "") == chromosome[:500]


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match=r"tokenizer\.source"):
        load_tokenizer(str(tmp_path))


def test_wordpiece_knows_the_characters_that_its_sample_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SAMPLE_CHARACTERS", 500)
    rare = ["東京", "Ωμέγα", "नमस्ते", "Éa😀"]
    corpus = Corpus("key", [write_lines(tmp_path / "a.txt", sentences(300) + rare)])
    tokenizer = training.train_or_reuse_tokenizer([corpus], TokenizerRecipe("bert", "wordpiece", 200), Cache(tmp_path))
    assert [tokenizer.decode(ids).replace(" ", "") for ids in tokenizer.encode(rare)] == rare


@pytest.mark.parametrize("arch", ["bert", "roberta", "t5"])
def test_a_long_record_encoded_in_pieces_keeps_its_ids(arch, tokenizers, monkeypatch):
    monkeypatch.setattr("mlm_tpu.tokenization.tokenizer._LONGEST_PIECE", 50)
    records = ["  ".join(sentences(9)), "a fox."]
    tokens, lengths = tokenizers[arch].encode_flat(records)
    assert [ids.tolist() for ids in np.split(tokens, lengths[:1])] == tokenizers[arch].encode(records)


@given(
    st.lists(st.text("aT e.,ΣÉ\u0301\t\n\u00a0\x00東#[]", max_size=30) | st.just("a [MASK] fox"), min_size=1),
    st.booleans(),
)
def test_encoding_each_distinct_word_once_keeps_the_ids(tokenizers, records, normalized):
    backend = library.Tokenizer.from_str(tokenizers["bert"].backend.to_str())
    backend.normalizer = library.normalizers.BertNormalizer() if normalized else None
    tokenizer = replace(tokenizers["bert"], backend=backend)
    assert tokenizer._by_word
    tokens, lengths = tokenizer.encode_flat(records)
    assert [ids.tolist() for ids in np.split(tokens, lengths.cumsum()[:-1])] == tokenizer.encode(records)
