"""Training on a corpus of many windows."""

from unittest import mock

import pytest

import mlm_tpu
from mlm_tpu.batching.block_sampler import BlockSampler
from mlm_tpu.store import blocks
from tests.batching.planners import BLOCK_RECORDS, windows_of
from tests.support import ONE_BUCKET, SAVE_AT_THE_END, losses, tiny


def spy_on(method):
    return mock.patch.object(BlockSampler, method, autospec=True, side_effect=getattr(BlockSampler, method))


@pytest.mark.slow
def test_a_run_resumes_from_its_cursor_without_going_through_the_earlier_windows(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_RECORDS", BLOCK_RECORDS)

    def train(folder, steps):
        overrides = [f"data.cache_dir={tmp_path}/cache", "data.holdout=0", "objective.whole_word=true"]
        overrides += ["optimizer.schedule=constant", f"train.steps={steps}"]
        mlm_tpu.train(tiny(corpus, tmp_path / folder, ONE_BUCKET, *SAVE_AT_THE_END, *overrides))

    with windows_of(15):
        train("whole", 44)
        train("parts", 40)
        with spy_on("window_histogram") as counted, spy_on("load") as loaded:
            train("parts", 44)
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")

    first_loaded = loaded.call_args_list[0].args[1]
    assert first_loaded > 10
    sampled_to_estimate_an_epoch = {0, 1, 2, 3}
    assert {call.args[1] for call in counted.call_args_list} <= sampled_to_estimate_an_epoch | {first_loaded}
