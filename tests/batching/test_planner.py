from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlm_tpu.batching.format_1 import epoch_sampler
from mlm_tpu.batching.format_1.epoch_sampler import EpochSampler
from tests.batching.planners import numbered_sources, planner_of, records_of, tokens_of, windows_of
from tests.support import task_for

ORDERS = st.sampled_from([1, 2])
WINDOW_RECORDS = st.sampled_from([7, 10**6])


def sources_of_lengths(longest):
    return st.lists(st.lists(st.integers(1, longest), min_size=1, max_size=80), min_size=1, max_size=3)


def plans_by_epoch(planner, epochs):
    """The batches of each of the first epochs."""
    plans = [[] for _ in range(epochs)]
    number = 0
    while (epoch := planner.describe(number).cursor.window // planner.sampler.windows) < epochs:
        plans[epoch].append(planner.plan(number))
        number += 1
    return plans


@given(
    lengths=sources_of_lengths(62),
    arch=st.sampled_from(["bert", "t5"]),
    window=WINDOW_RECORDS,
    order=ORDERS,
    packing=st.sampled_from(["segments", "none"]),
    buckets=st.sampled_from(["auto", (64,), (2, 16, 40, 64)]),
    tokens=st.integers(64, 700),
)
def test_every_record_is_seen_once_an_epoch_and_fits_its_row(tokenizers, lengths, arch, window, **options):
    with windows_of(window):
        planner = planner_of(numbered_sources(lengths), tokenizers[arch], max_length=64, **options)
    inputs, targets = task_for(tokenizers[arch]).sizes(np.concatenate(lengths))
    epochs = plans_by_epoch(planner, 3)
    for epoch, plans in enumerate(epochs):
        assert sorted(np.concatenate([records_of(plan) for plan in plans])) == list(range(len(inputs)))
        assert len(set(np.concatenate([plan.examples.ids for plan in plans]))) == len(inputs)
        for plan in plans:
            assert set(plan.examples.epochs) == {epoch}
            assert plan.bucket in planner.batches_by_bucket
            assert len(plan.rows.lengths) == options["tokens"] // plan.bucket.length
            for row in np.split(records_of(plan), plan.rows.ends):
                assert inputs[row].sum() <= plan.bucket.length
                assert targets[row].sum() <= plan.bucket.targets
                assert options["packing"] == "segments" or len(row) <= 1

    assert planner.first_epoch() == range(len(epochs[0]))
    if planner.sampler.windows <= 8:
        assert planner.count_steps(Fraction(3)) == sum(map(len, epochs))
        positions = sum(plan.bucket.rows * plan.bucket.length for plan in epochs[0])
        assert planner.packing_efficiency == inputs.sum() / positions


@given(
    lengths=sources_of_lengths(200),
    window=WINDOW_RECORDS,
    order=ORDERS,
    packing=st.sampled_from(["segments", "concat"]),
    overlong=st.sampled_from(["split", "crop", "truncate"]),
)
def test_an_epoch_has_each_token_that_cutting_leaves_once(tokenizers, lengths, window, **options):
    with windows_of(window):
        planner = planner_of(numbered_sources(lengths), tokenizers["t5"], max_length=64, tokens=256, **options)
    expected = np.concatenate(lengths)
    if options["packing"] == "segments" and options["overlong"] != "split":
        expected = np.minimum(expected, planner.sizes.max_tokens)
    for plans in plans_by_epoch(planner, 2):
        np.testing.assert_array_equal(np.bincount(np.concatenate([tokens_of(plan) for plan in plans])), expected)


@given(
    lengths=sources_of_lengths(200),
    window=WINDOW_RECORDS,
    hosts=st.integers(1, 7),
    first_step=st.integers(0, 60),
    is_mixture=st.booleans(),
    order=ORDERS,
    packing=st.sampled_from(["segments", "none", "concat"]),
)
def test_any_number_of_hosts_that_begin_at_any_step_load_the_same_batches(
    tokenizers, lengths, window, hosts, first_step, is_mixture, **options
):
    def new_planner():
        shares = [3, 1, 2][: len(lengths)] if is_mixture else None
        with windows_of(window):
            sources = numbered_sources(lengths)
            return planner_of(sources, tokenizers["bert"], shares=shares, max_length=64, tokens=320, **options)

    def rows_of(plan):
        examples = list(zip(records_of(plan), plan.lengths, plan.examples.ids, plan.examples.epochs, strict=True))
        return [examples[start:end] for start, end in zip(plan.rows.starts, plan.rows.ends, strict=True)]

    alone = new_planner()
    infos = []
    expected = []
    for number in range(first_step + 8):
        infos.append(alone.describe(number))
        expected.append(rows_of(alone.plan(number)))
        assert infos[-1].real_tokens == sum(length + 2 for row in expected[-1] for _, length, _, _ in row)

    for host in range(hosts):
        planner = new_planner()
        if host % 2 and first_step:  # The others count the windows from the first.
            planner.resume_from(infos[first_step - 1].cursor)
        for number in range(first_step, first_step + 8):
            assert planner.describe(number) == infos[number]
            rows = np.arange(host, len(expected[number]) + hosts, hosts)
            padded = expected[number] + [[]] * hosts
            assert rows_of(planner.plan(number, rows)) == [padded[row] for row in rows]


@given(lengths=st.lists(st.integers(1, 200), min_size=1, max_size=80), packing=st.sampled_from(["segments", "concat"]))
def test_one_source_in_one_window_has_the_batches_of_order_1(tokenizers, lengths, packing):
    old, new = (
        planner_of(numbered_sources([lengths]), tokenizers["bert"], order=order, seed=5, packing=packing, max_length=64)
        for order in (1, 2)
    )
    for number in (0, 1, 7, 1000):
        np.testing.assert_equal(tuple(new.plan(number).examples), tuple(old.plan(number).examples))


@pytest.mark.parametrize("window", [50, 10**6])
def test_a_batch_depends_on_its_number_and_the_seed_alone(tokenizers, window):
    sources = numbered_sources([np.random.default_rng(0).integers(1, 60, 500)])
    with windows_of(window):
        first, second, other = (
            planner_of(sources, tokenizers["bert"], seed=seed, max_length=64, tokens=256) for seed in (1, 1, 2)
        )
    in_order = [records_of(first.plan(number)).tolist() for number in range(200)]
    assert [records_of(second.plan(n)).tolist() for n in (199, 3, 120)] == [in_order[n] for n in (199, 3, 120)]
    assert records_of(other.plan(0)).tolist() != in_order[0]
    assert len(set(map(frozenset, in_order))) == 200


def test_the_windows_of_order_1_draw_from_the_whole_corpus_anew_each_epoch(monkeypatch):
    monkeypatch.setattr(epoch_sampler, "MIN_WINDOW_EXAMPLES", 1000)
    sampler = EpochSampler(np.full(10_000, 8), 64)
    first, again = sampler.sample(0, 0, 0)[0], sampler.sample(0, 1, 0)[0]
    assert np.bincount(first // 1000).min() > 60
    assert 60 < len(np.intersect1d(first, again)) < 140


@pytest.mark.parametrize(
    ("lengths", "max_length", "expected"),
    [
        ([126, 254, 510] * 400, 512, [128, 256, 512]),
        ([126, 254, 510, 1022, 2046] * 400, 2048, [256, 512, 1024, 2048]),
        ([30] * 4000, 512, [128]),
        ([30] * 4000 + [500], 512, [128, 512]),
        ([68] * 4000, 512, [512]),  # One to a row would leave 128 half empty.
        ([40, 190] * 400, 192, [192]),
    ],
)
def test_automatic_buckets_are_the_halvings_that_the_corpus_fills(tokenizers, lengths, max_length, expected):
    planner = planner_of(numbered_sources([lengths]), tokenizers["bert"], max_length=max_length, tokens=4096)
    assert [bucket.length for bucket in planner.batches_by_bucket] == expected


def test_without_packing_the_buckets_follow_the_histogram(tokenizers):
    planner = planner_of(numbered_sources([[28, 90, 300] * 500]), tokenizers["bert"], packing="none", tokens=4096)
    assert [bucket.length for bucket in planner.buckets] == [32, 96, 304]
