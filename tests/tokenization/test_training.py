import random

import pytest

from mlm_tpu.cache import Cache, digest
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.tokenization import training
from mlm_tpu.tokenization.training import TokenizerRecipe
from tests.support import sentences, write_lines

KINDS = ["bpe", "wordpiece", "unigram"]


def round_trip(tokenizer, text):
    [ids] = tokenizer.encode([text])
    return tokenizer.decode(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_training_gives_the_same_tokenizer_every_time(kind):
    recipe = TokenizerRecipe("bert", kind, 320)
    trained = [training.train(sentences(300), recipe) for _ in range(3)]
    assert len({tokenizer.backend.to_str() for tokenizer in trained}) == 1
    assert trained[0].size <= 320


@pytest.mark.parametrize("arch", ["roberta", "t5"])
def test_bpe_and_unigram_lose_nothing_of_a_script_that_they_have_not_seen(arch, tokenizers):
    text = "Naïve  東京, ☃ and ﬁ"
    assert round_trip(tokenizers[arch], text) == text


@pytest.mark.parametrize("kind", KINDS)
def test_case_is_kept_unless_lowercasing_is_asked_for(kind):
    cased = training.train(sentences(50), TokenizerRecipe("bert", kind, 320, lowercase=False))
    uncased = training.train(sentences(50), TokenizerRecipe("bert", kind, 320, lowercase=True))
    assert cased.encode(["The otter"]) != cased.encode(["the otter"])
    assert uncased.encode(["The otter"]) == uncased.encode(["the otter"])


@pytest.mark.parametrize("kind", KINDS)
def test_unbroken_sequences_are_learned_from_a_bounded_sample_of_short_words(kind):
    chromosome = "".join(random.Random(0).choices("ACGT", k=300_000))
    passages = training.sample([chromosome], 20_000)
    words = " ".join(passages).split()
    assert sum(map(len, words)) == 20_000
    assert max(map(len, words)) == 64
    assert max(chromosome.index(word) for word in words) > 200_000

    tokenizer = training.train(passages, TokenizerRecipe("bert", kind, 320))
    gene = chromosome[:500]
    assert round_trip(tokenizer, gene).replace(" ", "") == gene


def test_wordpiece_knows_the_characters_that_its_sample_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SAMPLE_CHARACTERS", 500)
    rare_words = ["東京", "Ωμέγα", "नमस्ते", "Éa😀"]
    corpus = Corpus("key", [write_lines(tmp_path / "a.txt", sentences(300) + rare_words)])
    recipe = TokenizerRecipe("bert", "wordpiece", 200)
    tokenizer = training.train_or_reuse_tokenizer([corpus], recipe, Cache(tmp_path))
    for word in rare_words:
        assert round_trip(tokenizer, word).replace(" ", "") == word


def test_a_trained_tokenizer_is_cached_under_the_released_key(corpus, tmp_path):
    corpora = [Corpus("key", [corpus])]
    cache = Cache(tmp_path)
    training.train_or_reuse_tokenizer(corpora, TokenizerRecipe("t5", "bpe", 300, True, 2), cache)

    released_recipe = {"arch": "t5", "kind": "bpe", "vocab_size": 300, "lowercase": True, "extra_ids": 2}
    name = digest([fingerprint(corpora, cache), released_recipe])
    assert (tmp_path / "tokenizers" / name / "tokenizer.json").exists()
