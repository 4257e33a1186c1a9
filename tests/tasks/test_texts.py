"""The inputs of labelled tasks, against what Transformers makes of the same texts."""

import random

import numpy as np
import pytest
from tokenizers import pre_tokenizers

from mlm_tpu import UserError
from mlm_tpu.tasks.texts import encode_texts
from mlm_tpu.tasks.words import as_words, encode_words
from mlm_tpu.tokenization.loading import load_tokenizer
from tests.support import sentences


def some_words(count, seed):
    rng = random.Random(seed)
    return [" ".join(text.split()[: rng.randint(1, 12)]) for text in sentences(count, seed)]


@pytest.mark.parametrize("max_length", [9, 16, 200])
@pytest.mark.parametrize("has_pairs", [False, True])
@pytest.mark.parametrize("arch", ["bert", "roberta", "modernbert", "t5"])
def test_texts_and_pairs_get_the_ids_and_types_that_transformers_gives(tokenizers, arch, has_pairs, max_length):
    texts = some_words(60, seed=0)
    pairs = some_words(60, seed=1) if has_pairs else None
    theirs = tokenizers[arch].for_transformers()
    whole = theirs(texts, pairs).input_ids
    expected = theirs(texts, pairs, truncation=True, max_length=max_length, return_token_type_ids=True)

    ours = encode_texts(tokenizers[arch], texts, pairs, max_length)
    assert [ids.tolist() for ids, _ in ours] == expected.input_ids
    assert [types.tolist() for _, types in ours] == expected.token_type_ids
    assert ours.truncated == sum(len(ids) > max_length for ids in whole)


def test_a_row_without_room_for_both_texts_is_refused(tokenizers):
    with pytest.raises(UserError, match="no room for text"):
        encode_texts(tokenizers["bert"], ["a"], ["a"], 4)


@pytest.mark.parametrize("arch", ["bert", "roberta"])
def test_a_words_first_token_is_where_transformers_finds_it(tokenizers, arch):
    words = [text.split() for text in some_words(40, seed=0)]
    theirs = tokenizers[arch].for_transformers()
    if arch == "roberta":
        theirs.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    expected = theirs(words, is_split_into_words=True)

    ours = encode_words(tokenizers[arch], words, 200)
    assert [ids.tolist() for ids, _ in ours.texts] == expected.input_ids
    first_tokens = [expected.word_ids(n).index(word) for n in range(40) for word in range(len(words[n]))]
    assert ours.first_tokens.tolist() == first_tokens


def test_a_long_sentence_is_split_between_words_and_every_word_keeps_a_token(tokenizers):
    tokenizer = tokenizers["bert"]
    dropped = "\u200b"
    longer_than_a_row = "a." * 20
    words = [[*text.split(), dropped] for text in sentences(30)] + [[], ["a", longer_than_a_row, "a"]]
    encoded = encode_words(tokenizer, words, 16)

    unknown = [tokenizer.special_token_id("unk_token")]
    expected = [(ids or unknown)[:14] for sentence in words for ids in tokenizer.encode(sentence)]
    found = []
    for (ids, _), starts in zip(encoded.texts, np.split(encoded.first_tokens, encoded.words.ends[:-1]), strict=True):
        assert len(ids) <= 16
        found += [word.tolist() for word in np.split(ids[:-1], starts)[1:]]
    assert found == expected
    assert encoded.texts.truncated == 1
    assert not set(np.cumsum([len(sentence) for sentence in words])) - set(encoded.words.ends)


def test_a_sequence_is_tagged_by_residue_and_text_by_word(tokenizers):
    assert as_words("MKV LA", load_tokenizer("protein")) == [*"MKVLA"]
    assert as_words("MKV LA", tokenizers["bert"]) == ["MKV", "LA"]
