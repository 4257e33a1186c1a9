import gc
import json
import signal
import threading
from functools import partial

import jax
import psutil
import pytest

import mlm_tpu
from mlm_tpu.commands import train
from tests.pod.processes import run
from tests.support import ONE_BUCKET, losses, metrics, sentences, tiny, tiny_arguments, write_lines


def test_a_callback_sees_every_line_and_ends_the_run_which_then_resumes(corpus, finished, tmp_path):
    seen = []
    callbacks = [lambda line: line.clear() or 1, seen.append, lambda line: line["step"] == 6]
    summary = mlm_tpu.train(tiny(corpus, tmp_path), callbacks=callbacks)
    assert seen == [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert (summary["steps"], summary["exported_step"]) == (6, 6)
    assert summary["validation_loss"] == seen[-1]["loss"]

    assert mlm_tpu.train(tiny(corpus, tmp_path))["steps"] == 12
    assert losses(tmp_path) == losses(finished())


@pytest.mark.slow
@pytest.mark.parametrize("split", ["validation", "sts"])
def test_a_score_ends_the_run_at_its_step_with_the_later_phases(corpus, tmp_path, split):
    pairs = write_lines(tmp_path / "sts.csv", ["a,b,y", "The otter,One moth,1", "a comet,the fox,2", "That,jabs,3"])
    overrides = {
        "phases": [{"name": "first"}, {"name": "second", "train": {"steps": 2}}],
        "evaluations": [{"name": "sts", "kind": "similarity", "path": pairs, "column": "a", "pair": "b", "label": "y"}],
    }
    folder = tmp_path / "run"
    summary = mlm_tpu.train(
        tiny(corpus, folder, ONE_BUCKET), overrides, callbacks=[lambda line: line["split"] == split]
    )
    assert summary["steps"] == metrics(folder)[-1]["step"] == 4
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["4"]


@pytest.mark.slow
def test_the_runs_of_a_sweep_leave_nothing_behind_even_if_a_callback_raises(corpus, tmp_path):
    def prune(line):
        if line["step"] == 5:
            raise LookupError("pruned")

    def held():
        gc.collect()
        return {
            "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            "arrays": len(jax.live_arrays()),
            "threads": threading.active_count(),
            "files": len(psutil.Process().open_files()),
        }

    handlers = held()["handlers"]
    mlm_tpu.train(tiny(corpus, tmp_path / "first", ONE_BUCKET))
    after_one = held()
    with pytest.raises(LookupError, match="pruned"):
        mlm_tpu.train(tiny(corpus, tmp_path / "second", ONE_BUCKET), callbacks=[prune])
    assert (tmp_path / "second" / "checkpoints" / "5").exists()
    mlm_tpu.train(tiny(corpus, tmp_path / "second", ONE_BUCKET))  # So its lock was released.
    now = held()
    assert now.pop("handlers") == handlers
    assert {name: count for name, count in now.items() if count > after_one[name]} == {}


def pass_data_and_a_callback():
    def stop(line):
        print("Called back at", line["step"])
        return line["step"] == 3

    train.train = partial(train.train, data={"train": sentences(400)}, callbacks=[stop])


@pytest.mark.slow
def test_two_hosts_take_data_in_memory_and_the_first_ones_callback_stops_both(finished, tmp_path):
    arguments = tiny_arguments("unread.txt", tmp_path, ONE_BUCKET)
    outputs = run(arguments, hosts=2, patches=[pass_data_and_a_callback])
    assert ["Called back" in output for output in outputs] == [True, False]
    assert all("A callback has stopped the run at step 3." in output for output in outputs)
    assert losses(tmp_path) == pytest.approx(losses(finished(ONE_BUCKET))[:3], abs=1e-4)


def test_one_function_is_not_taken_for_a_list_of_callbacks(corpus, tmp_path):
    with pytest.raises(mlm_tpu.UserError, match=r"callbacks=\[print\]"):
        mlm_tpu.train(tiny(corpus, tmp_path), callbacks=print)
