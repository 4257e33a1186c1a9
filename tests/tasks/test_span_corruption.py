from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlm_tpu import UserError
from mlm_tpu.config.schema import ObjectiveConfig
from mlm_tpu.tasks.hashing import hashed
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.span_corruption import SpanCorruption, sentinels_needed
from tests.support import objective_for

FIRST = 1000  # Records count up from here, past every id of the tokenizer.


def corrupt(objective, lengths, keys):
    """For each record: its inputs, labels and decoder inputs."""
    records = Ragged(np.array(lengths))
    result = objective.corrupt(records.offsets.astype(np.int32) + FIRST, records, hashed(np.array(keys)))
    targets = (np.split(array, result.targets.ends[:-1]) for array in (result.labels, result.decoder_input_ids))
    parts = zip(np.split(result.input_ids, result.inputs.ends[:-1]), *targets, strict=True)
    return [[array.tolist() for array in record] for record in parts]


def check(objective, length, inputs, labels, decoder_inputs):
    assert inputs[-1] == labels[-1] == objective.eos_id
    assert decoder_inputs == [objective.pad_id, *labels[:-1]]
    assert [len(inputs), len(labels)] == [size[0] for size in objective.sizes(np.array([length]))]
    spans = {}
    for token in labels[:-1]:
        if token < FIRST:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == [token for token in inputs[:-1] if token < FIRST] == list(objective.sentinels[: len(spans)])
    assert all(spans.values())
    assert all(max(pair) >= FIRST for pair in pairwise(inputs[:-1])), "spans touch"
    assert [t for token in inputs[:-1] for t in spans.get(token, [token])] == list(range(FIRST, FIRST + length))


def test_inputs_and_targets_rebuild_a_record_of_every_length(tokenizers):
    objective, lengths = objective_for(tokenizers["t5"], 1024), range(1, 1138)
    for length, result in zip(lengths, corrupt(objective, lengths, lengths), strict=True):
        check(objective, length, *result)


@given(st.lists(st.integers(1, 120), min_size=1, max_size=5), st.floats(0.01, 0.99), st.floats(1, 40))
def test_they_do_at_any_rate_and_span_length_and_whatever_the_neighbours(tokenizers, lengths, rate, span):
    objective = objective_for(tokenizers["t5"], rate=rate, mean_noise_span_length=span)
    for key, result in enumerate(corrupt(objective, lengths, range(len(lengths)))):
        check(objective, lengths[key], *result)
        assert corrupt(objective, [lengths[key]], [key]) == [result]


def test_the_sizes_are_the_published_ones(tokenizers):
    inputs, targets = objective_for(tokenizers["t5"]).sizes(np.array([141, 568, 1137]))
    assert (inputs.tolist(), targets.tolist()) == ([128, 512, 1024], [29, 114, 229])


@pytest.mark.parametrize("length", [2, 6, 60])
def test_spans_fall_anywhere(tokenizers, length):
    results = corrupt(objective_for(tokenizers["t5"]), [length] * 3000, range(3000))
    hidden = np.bincount([t - FIRST for _, labels, _ in results for t in labels if t >= FIRST], minlength=length)
    assert hidden.min() > 0.3 * hidden.mean()
    assert hidden[0] == pytest.approx(hidden[-1], rel=0.3)


def test_too_few_sentinels_are_refused_at_the_start(tokenizers):
    assert sentinels_needed(2048, ObjectiveConfig()) == 114
    with pytest.raises(UserError, match=r"needs 114 sentinels .* has 100"):
        SpanCorruption(tokenizers["t5"], ObjectiveConfig(), 2048)
    with pytest.raises(UserError, match=r"has 0.\nSet tokenizer.extra_ids=7"):
        SpanCorruption(tokenizers["bert"], ObjectiveConfig(), 128)
