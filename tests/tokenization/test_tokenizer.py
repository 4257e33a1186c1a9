import random
from dataclasses import replace

import numpy as np
import pytest
import tokenizers as hf_tokenizers
from hypothesis import given
from hypothesis import strategies as st

from mlm_tpu.tokenization import training
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.training import TokenizerRecipe
from tests.support import on_hub, sentences

SPELLS_SPECIAL_TOKENS = "a <pad> b</s> <s> [MASK] [SEP] <mask> <extra_id_0> <0x41>"
HUB_TOKENIZERS = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
]
AWKWARD_RECORD = st.text("aT e.,ΣÉ\u0301\t\n\u00a0\x00東#[]", max_size=30) | st.just("a [MASK] fox")


def encode_flat_per_record(tokenizer, records):
    """The result of `encode_flat`, in the form that `encode` returns."""
    tokens, lengths = tokenizer.encode_flat(records)
    boundaries = lengths.cumsum()[:-1]
    return [ids.tolist() for ids in np.split(tokens, boundaries)]


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
@pytest.mark.parametrize("arch", ["bert", "roberta", "t5"])
def test_text_that_spells_special_tokens_stays_text(arch, kind):
    tokenizer = training.train([SPELLS_SPECIAL_TOKENS] * 50, TokenizerRecipe(arch, kind, 400, extra_ids=3))
    [ids] = tokenizer.encode([SPELLS_SPECIAL_TOKENS])
    assert tokenizer.is_text_token[ids].all()
    assert tokenizer.decode(ids).replace(" ", "") == SPELLS_SPECIAL_TOKENS.replace(" ", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", HUB_TOKENIZERS)
def test_a_hub_tokenizer_keeps_its_ids_and_keeps_text_as_text(name, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = load_tokenizer(on_hub(name))
    reference = AutoTokenizer.from_pretrained(name)
    assert tokenizer.size == len(reference)

    [spelled_ids] = tokenizer.encode([SPELLS_SPECIAL_TOKENS])
    emitted_special_ids = set(spelled_ids) & set(reference.all_special_ids)
    assert emitted_special_ids <= {reference.unk_token_id}

    lines = [*sentences(5), "Naïve  東京     ☃ ﬁne"]
    expected = reference(lines)["input_ids"]
    before, after = tokenizer.template_ids
    assert [before + ids + after for ids in tokenizer.encode(lines)] == expected

    tokenizer.save(tmp_path)
    reloaded = AutoTokenizer.from_pretrained(tmp_path)
    assert reloaded(lines)["input_ids"] == expected


@pytest.mark.parametrize("arch", ["bert", "roberta", "t5"])
def test_a_long_record_encoded_in_pieces_keeps_its_ids(arch, tokenizers, monkeypatch):
    monkeypatch.setattr("mlm_tpu.tokenization.tokenizer._MAX_PIECE_CHARACTERS", 50)
    records = ["  ".join(sentences(9)), "a fox."]
    assert encode_flat_per_record(tokenizers[arch], records) == tokenizers[arch].encode(records)


@given(records=st.lists(AWKWARD_RECORD, min_size=1), normalized=st.booleans())
def test_encoding_each_distinct_word_once_keeps_the_ids(tokenizers, records, normalized):
    backend = hf_tokenizers.Tokenizer.from_str(tokenizers["bert"].backend.to_str())
    backend.normalizer = hf_tokenizers.normalizers.BertNormalizer() if normalized else None
    tokenizer = replace(tokenizers["bert"], backend=backend)
    assert tokenizer._word_encoder is not None
    assert encode_flat_per_record(tokenizer, records) == tokenizer.encode(records)


@pytest.mark.parametrize("add_prefix_space", [False, True])
@pytest.mark.parametrize("normalizer", [None, "Lowercase", "NFC"])
def test_byte_level_bpe_keeps_its_ids_word_by_word(tokenizers, normalizer, add_prefix_space):
    white_space = [character for character in map(chr, range(0x10000)) if character.isspace()]
    pieces = [*" " * 30, *white_space, *"aaeΣя語7.'\u0301\u180e\ufeff\x00", "'s", "<mask>", "😀"]
    rng = random.Random(0)
    records = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(3000)]
    # Each distinct piece that the pre-tokenizer makes has an id of its own, so that any other split shows.
    backend = hf_tokenizers.Tokenizer(hf_tokenizers.models.WordLevel(unk_token="<unk>"))
    backend.pre_tokenizer = hf_tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.normalizer = getattr(hf_tokenizers.normalizers, normalizer)() if normalizer else None
    backend.train_from_iterator(records, hf_tokenizers.trainers.WordLevelTrainer(special_tokens=["<unk>"]))

    tokenizer = replace(tokenizers["roberta"], backend=backend)
    assert tokenizer._word_encoder is not None
    without_repeats = [f"a{number}" for number in range(11_000)]
    for batch in (records, records[:100], [""], [" "], without_repeats):
        assert encode_flat_per_record(tokenizer, batch) == [backend.encode(record).ids for record in batch]
