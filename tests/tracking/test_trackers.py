import math
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mlm_tpu.tracking.jsonl import JsonlTracker, read_metrics
from mlm_tpu.tracking.tensorboard import TensorBoardTracker
from mlm_tpu.tracking.tracker import CompositeTracker


def test_both_files_hold_each_step_once_after_a_restart(tmp_path):
    for start, losses in [(0, [4.0, 3.0, 9.0, 9.0]), (2, [2.0, math.nan, 1.0])]:
        tracker = CompositeTracker(
            [JsonlTracker(tmp_path / "metrics.jsonl", start), TensorBoardTracker(tmp_path / "board", start)]
        )
        for step, loss in enumerate(losses, start + 1):
            tracker.log(step, "train", {"loss": loss, "lr": 0.5})
    assert [line["loss"] for line in read_metrics(tmp_path / "metrics.jsonl")] == [4, 3, 2, None, 1]
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == [(1, 4), (2, 3), (3, 2), (5, 1)]
    assert len(board.Scalars("train/lr")) == 5


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_no_room_for_tensorboard_is_raised_at_once(tmp_path):
    tracker = TensorBoardTracker(tmp_path / "board", 0)
    [events] = (tmp_path / "board").iterdir()
    events.unlink()
    events.symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        tracker.log(1, "train", {"loss": 1.0})
