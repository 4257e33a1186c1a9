import signal

import pytest

from tests.pod import patches
from tests.pod.conftest import STEPS
from tests.pod.processes import Pod, run
from tests.support import ONE_BUCKET, SAVE_AT_THE_END, contents, losses, metrics

pytestmark = pytest.mark.slow
bert_alone = pytest.mark.parametrize("arch", ["bert"], indirect=True)
SLOWED = [patches.slow_steps]


def saved(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir() if path.name.isdecimal())


def test_two_kills_one_in_a_save_change_no_bit(undisturbed, arguments, tmp_path):
    with Pod(arguments(tmp_path), patches=[patches.hang_after_step_13]) as pod:
        pod.wait_until(lambda: (tmp_path / "checkpoints" / "10").exists() and "step 13 " in pod.output())
    with Pod(arguments(tmp_path), patches=[patches.hang_before_step_30_is_whole]) as pod:
        pod.wait_for("Hanging in a save")
    assert any((tmp_path / "checkpoints").glob("30.*tmp/weights*"))
    assert saved(tmp_path) == [10, 20]
    assert "Resuming from step 20" in run(arguments(tmp_path))[0]
    assert contents(tmp_path / "hf") == contents(undisturbed / "hf")
    assert [line["step"] for line in metrics(tmp_path)] == list(range(1, STEPS + 1))
    for split in ("train", "validation"):
        assert losses(tmp_path, split) == losses(undisturbed, split)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["20", "30", "40"]


@pytest.mark.every_python
def test_sigterm_to_one_of_two_hosts_saves_a_step_that_one_host_resumes(undisturbed, arguments, tmp_path):
    with Pod(arguments(tmp_path, "mesh.fsdp=2", *SAVE_AT_THE_END), hosts=2, patches=SLOWED) as pod:
        pod.wait_for("step 3 ", host=1)
        pod.signal(signal.SIGTERM, host=1)
        outputs = pod.end(75, 75)
    [step] = saved(tmp_path)
    assert 3 <= step < 20
    assert all(f"Stopped at step {step}," in output for output in outputs)
    assert f"Resuming from step {step}" in run(arguments(tmp_path, "mesh.pmap=true", *SAVE_AT_THE_END))[0]
    assert losses(tmp_path) == pytest.approx(losses(undisturbed), abs=1e-4)


@bert_alone
@pytest.mark.parametrize(
    ("number", "statuses"), [(signal.SIGTERM, [75]), (signal.SIGINT, [130]), (signal.SIGINT, [130, 75])]
)
def test_a_signal_saves_the_step(arguments, tmp_path, number, statuses):
    overrides = *SAVE_AT_THE_END, ONE_BUCKET, "train.steps=900", "data.holdout=0"
    with Pod(arguments(tmp_path, *overrides), hosts=len(statuses), patches=SLOWED) as pod:
        pod.wait_for("step 3 ")
        pod.signal(number)
        outputs = pod.end(*statuses)
    assert saved(tmp_path) == [metrics(tmp_path)[-1]["step"]]
    assert all("same command" in output and "Traceback" not in output for output in outputs)


@bert_alone
def test_a_live_run_keeps_its_folder_and_a_dead_one_does_not(arguments, tmp_path):
    given = arguments(tmp_path, ONE_BUCKET, "train.steps=1", "data.holdout=0")
    with Pod(given) as first:
        first.wait_for("Compiling")
        first.signal(signal.SIGSTOP)
        assert "A live run is using" in run([*given, "--restart"], 2)[0]
    assert not (tmp_path / "earlier").exists()
    run(given)


@bert_alone
@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_host_ends_the_other_in_bounded_time(arguments, tmp_path, victim):
    # Saving by the clock alone, which the two hosts must read alike.
    overrides = *SAVE_AT_THE_END, "train.save_every_minutes=0.001", ONE_BUCKET, "train.steps=900", "data.holdout=0"
    with Pod(arguments(tmp_path, *overrides), hosts=2, patches=[*SLOWED, patches.impatient]) as pod:
        pod.wait_until(lambda: (tmp_path / "checkpoints" / "10").exists())
        pod.signal(signal.SIGKILL, victim)
        # Ours for a lost host, or JAX's own abort. `launch` retries both, and would not retry a traceback's 1.
        assert pod.status(1 - victim, seconds=90) in (75, -signal.SIGABRT), pod.output(1 - victim)
    assert saved(tmp_path)[0] == 10


@bert_alone
def test_a_host_that_fails_alone_exits_without_waiting_for_the_other(arguments, tmp_path):
    with Pod(arguments(tmp_path), hosts=2, patches=[patches.fail_on_host_1]) as pod:
        pod.wait_for("a bug on one host", host=1)
        assert pod.status(1, seconds=60) == 1
