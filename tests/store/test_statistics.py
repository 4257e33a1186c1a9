import math
from unittest import mock

import numpy as np
import pytest

from mlm_tpu.commands.prepare import prepare
from mlm_tpu.store import statistics
from mlm_tpu.store.records import Records
from mlm_tpu.store.statistics import unigram_entropy
from tests.support import ListedSource, tiny, write_lines


def test_the_unigram_entropy_is_that_of_all_sources_in_nats():
    sources = [ListedSource([[5, 5, 6]]), ListedSource([]), ListedSource([[9]])]
    # Frequencies of 1/2, 1/4 and 1/4 make 1.5 bits.
    assert unigram_entropy(sources) == pytest.approx(1.5 * math.log(2))


def test_the_entropy_of_a_large_corpus_is_of_a_sample_in_which_each_source_has_its_share(monkeypatch):
    monkeypatch.setattr(statistics, "_ENTROPY_SAMPLE_TOKENS", 420)
    many_blocks = ListedSource([[1]] * 1000 + [[2]] * 1000, block_records=10)
    one_block = ListedSource([[3]] * 2000)
    assert unigram_entropy([many_blocks, one_block]) == pytest.approx(1.5 * math.log(2))
    assert [len(blocks) for blocks in many_blocks.loaded] == [20]


def test_validation_records_that_training_has_too_are_counted_with_their_copies(tmp_path, capsys):
    train = write_lines(tmp_path / "a.txt", ["MK" + "A" * count for count in range(40)])
    validation = write_lines(tmp_path / "b.txt", ["MKA", "MKA", "MKAAA", "W", "WW"])
    overrides = [f"data.validation={validation}", "tokenizer.source=protein", f"data.cache_dir={tmp_path}/cache"]

    def assert_reported():
        prepare(tiny(train, tmp_path / "run", *overrides))
        assert "3 of 5 validation records are in data.train too" in capsys.readouterr().err

    assert_reported()
    with mock.patch.object(statistics, "write_checked_json", side_effect=AssertionError("It is not remembered.")):
        assert_reported()
    for entry in tmp_path.glob("cache/checks/*"):
        entry.write_text("")
    assert_reported()


def test_positions_hold_past_two_to_the_32_tokens():
    filler = np.broadcast_to(np.uint8(0), 1 << 24)
    fillers = Records.end_to_end([filler] * 257, np.full(257, len(filler), np.uint32))
    records = Records.concatenate([fillers, ListedSource([[1, 2], [3]]).load([0])])
    assert records.starts[-1] > 2**32
    assert records.read(records.starts[:-3:-1], records.lengths[:-3:-1]).tolist() == [3, 1, 2]
