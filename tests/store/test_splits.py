import numpy as np
import pytest

from mlm_tpu.store.format_1 import splits
from mlm_tpu.store.format_1.splits import split_store
from tests.support import records_of, sentences


def split_lines(lines, tokenizer, share, **options):
    store = records_of(lines, tokenizer).store
    return split_store(store, share, **options)


def test_a_duplicate_is_never_in_both_splits(tokenizers):
    distinct = sorted(set(sentences(200)))
    lines = np.array(distinct * 3)
    result = split_lines(lines, tokenizers["bert"], 0.1)

    held_out = set(lines[result.validation.indices])
    assert len(result.validation) == len(held_out) == round(0.1 * len(distinct))
    remaining = list(set(distinct) - held_out)
    assert sorted(lines[result.train.indices]) == sorted(remaining * 3)


def test_the_holdout_depends_on_neither_order_nor_tokenizer(tokenizers):
    def held_out(lines, arch):
        validation = split_lines(lines, tokenizers[arch], 0.1).validation
        return {lines[index] for index in validation.indices}

    lines = sentences(100)
    assert held_out(lines, "bert") == held_out(lines[::-1], "t5")


@pytest.mark.parametrize(
    ("lines", "share", "expected"),
    [
        (["a"], 0.5, 0),
        (["a", "a"], 0.5, 0),
        (["a", "b"], 0.01, 1),
        (["a", "b"], 0.99, 1),
        (list("abcdefgh"), 0.9, 3),
    ],
)
def test_at_least_one_is_held_out_and_never_all_or_too_many(lines, share, expected, tokenizers, monkeypatch):
    monkeypatch.setattr(splits, "MAX_HELD_OUT", 3)
    result = split_lines(lines, tokenizers["bert"], share)
    assert len(result.validation or ()) == expected
    assert len(result.train) == len(lines) - expected


@pytest.mark.parametrize(("deduplicate", "kept"), [(False, [0, 1, 2, 3, 4]), (True, [0, 1, 3])])
def test_duplicates_are_counted_and_deduplication_keeps_each_first_copy(tokenizers, deduplicate, kept):
    result = split_lines(["b", "a", "b", "c", "a"], tokenizers["bert"], 0, deduplicate=deduplicate)
    assert result.train.indices.tolist() == kept
    assert result.duplicates == 2
    assert result.validation is None
