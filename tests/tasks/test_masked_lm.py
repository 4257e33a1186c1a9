from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlm_tpu import UserError
from mlm_tpu.config.schema import ObjectiveConfig
from mlm_tpu.tasks.hashing import hashed
from mlm_tpu.tasks.masked_lm import MaskedLM
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import Examples
from mlm_tpu.tokenization import training
from tests.support import sentences, task_for


def corrupt(task, records, keys):
    """For each record: its inputs, target positions and labels."""
    layout = Ragged(np.array([len(record) for record in records]))
    encoded = task.encode(Examples(np.concatenate(records).astype(np.int32), layout, hashed(np.array(keys))))
    inputs = np.split(encoded.values["input_ids"], encoded.inputs.ends[:-1])
    positions = np.split(encoded.values["target_positions"], encoded.targets.ends[:-1])
    labels = np.split(encoded.values["labels"], encoded.targets.ends[:-1])
    return [[array.tolist() for array in record] for record in zip(inputs, positions, labels, strict=True)]


@given(
    st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=70), min_size=1, max_size=6),
    st.sampled_from(["0.01", "0.15", "0.3", "0.9"]),
    st.booleans(),
)
def test_labels_rebuild_each_record_and_special_tokens_are_never_targets(tokenizers, records, rate, whole_word):
    tokenizer = tokenizers["bert"]
    task = task_for(tokenizer, rate=float(rate), whole_word=whole_word)
    for key, (inputs, positions, labels) in enumerate(corrupt(task, records, range(len(records)))):
        record = records[key]
        assert corrupt(task, [record], [key]) == [[inputs, positions, labels]]
        budget = min(max(round(len(record) * Fraction(rate)), 1), sum(token > 4 for token in record))
        assert len(set(positions)) == len(labels) <= budget
        assert whole_word or len(labels) == budget
        assert all(label > 4 for label in labels)
        for position, label in zip(positions, labels, strict=True):
            inputs[position] = label
        assert inputs == [tokenizer.special_token_id("cls_token"), *record, tokenizer.special_token_id("sep_token")]


@pytest.mark.parametrize(("mask", "random"), [(0.8, 0.1), (0.5, 0.5), (0.0, 0.0)])
def test_targets_fall_evenly_and_are_masked_swapped_or_kept_in_their_shares(tokenizers, mask, random):
    tokenizer = tokenizers["roberta"]
    task = task_for(tokenizer, mask_replace_prob=mask, random_replace_prob=random)
    inputs, positions, _ = map(np.array, zip(*corrupt(task, [[9] * 20] * 8000, range(8000)), strict=True))
    assert abs(np.bincount(positions.ravel())[1:] / 8000 - 0.15).max() < 0.02
    shown = np.take_along_axis(inputs, positions, axis=1)
    is_mask = shown == tokenizer.special_token_id("mask_token")
    assert (is_mask.mean(), (shown == 9).mean()) == pytest.approx((mask, 1 - mask - random), abs=0.012)
    assert set(shown[~is_mask]) <= set(range(5, tokenizer.size))
    assert not random or len(set(shown[~is_mask])) > 300


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_whole_words_are_masked_whole(kind):
    recipe = training.TokenizerRecipe("bert", kind, 90 if kind == "wordpiece" else 300)
    lines = [line.replace(".", "") for line in sentences(200)]
    tokenizer = training.train(lines, recipe)
    encoded = tokenizer.backend.encode_batch(lines)
    results = corrupt(task_for(tokenizer, whole_word=True, rate=0.3), tokenizer.encode(lines), range(200))
    targets = words = 0
    for encoding, (_, positions, _) in zip(encoded, results, strict=True):
        touched = {encoding.word_ids[position] for position in positions}
        assert positions == [position for position, word in enumerate(encoding.word_ids) if word in touched]
        targets, words = targets + len(positions), words + len(touched)
    assert targets > 1.5 * words
    assert targets / sum(len(encoding) - 2 for encoding in encoded) == pytest.approx(0.3, abs=0.02)


def test_a_tokenizer_without_a_mask_token_is_refused(tokenizers):
    with pytest.raises(UserError, match="no mask token"):
        MaskedLM(tokenizers["t5"], ObjectiveConfig(), 64)
