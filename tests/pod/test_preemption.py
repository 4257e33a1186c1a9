import signal
import sys

import pytest

from tests.pod.conftest import STEPS
from tests.pod.processes import Pod, train
from tests.support import contents, losses, metrics

pytestmark = pytest.mark.slow

# A tiny model's run is over in a blink, so here each step takes a moment.
SLOWED = [
    sys.executable,
    "-c",
    """
import time
from mlm_tpu.cli.app import main
from mlm_tpu.training.programs import Programs
call = Programs.__call__
Programs.__call__ = lambda *arguments: time.sleep(0.1) or call(*arguments)
main()
""",
]


def saved(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir() if path.name.isdecimal())


def test_two_kills_one_in_a_save_change_no_bit(undisturbed, arguments, tmp_path):
    with Pod(arguments(tmp_path), program=SLOWED) as pod:
        pod.wait_until(lambda: (tmp_path / "checkpoints" / "10").exists() and "step 13 " in pod.output())
    with Pod(arguments(tmp_path), program=SLOWED) as pod:
        pod.wait_until(lambda: any((tmp_path / "checkpoints").glob("30.*tmp/weights*")))
    assert saved(tmp_path) == [10, 20]
    assert "Resuming from step 20" in train(arguments(tmp_path))[0]
    assert contents(tmp_path / "hf") == contents(undisturbed / "hf")
    assert [line["step"] for line in metrics(tmp_path)] == list(range(1, STEPS + 1))
    for split in ("train", "validation"):
        assert losses(tmp_path, split) == losses(undisturbed, split)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["20", "30", "40"]


def test_sigterm_to_one_of_two_hosts_saves_a_step_that_one_host_carries_on(undisturbed, arguments, tmp_path):
    with Pod(arguments(tmp_path, "mesh.fsdp=2", "train.save_every=1000"), hosts=2, program=SLOWED) as pod:
        pod.wait_for("step 3 ", host=1)
        pod.processes[1].terminate()
        outputs = pod.end(75, 75)
    [step] = saved(tmp_path)
    assert 3 <= step < 20
    assert all(f"Stopped at step {step}," in output for output in outputs)
    assert f"Resuming from step {step}" in train(arguments(tmp_path, "mesh.pmap=true"))[0]
    assert losses(tmp_path) == pytest.approx(losses(undisturbed), abs=1e-4)


@pytest.mark.parametrize("arch", ["bert"], indirect=True)
@pytest.mark.parametrize(
    ("number", "statuses"), [(signal.SIGTERM, [75]), (signal.SIGINT, [130]), (signal.SIGINT, [130, 75])]
)
def test_a_signal_saves_the_step(arguments, tmp_path, number, statuses):
    with Pod(arguments(tmp_path, "train.save_every=1000"), hosts=len(statuses), program=SLOWED) as pod:
        pod.wait_for("step 3 ")
        pod.processes[0].send_signal(number)
        outputs = pod.end(*statuses)
    assert saved(tmp_path) == [metrics(tmp_path)[-1]["step"]]
    assert all("same command" in output and "Traceback" not in output for output in outputs)


@pytest.mark.parametrize("arch", ["bert"], indirect=True)
def test_a_live_run_keeps_its_folder_and_a_dead_one_does_not(arguments, tmp_path):
    with Pod(arguments(tmp_path)) as first:
        first.wait_for("Compiling")
        first.processes[0].send_signal(signal.SIGSTOP)
        assert "A live run is using" in train([*arguments(tmp_path), "--restart"], 2)[0]
    assert not (tmp_path / "earlier").exists()
    train(arguments(tmp_path))


@pytest.mark.parametrize("arch", ["bert"], indirect=True)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_host_ends_the_other_in_bounded_time(arguments, tmp_path, victim):
    # Saving by the clock alone, which the two hosts must read alike.
    overrides = "train.save_every=1000", "train.eval_every=1000", "train.save_every_minutes=0.001"
    with Pod(arguments(tmp_path, *overrides, "train.steps=900"), hosts=2, program=SLOWED) as pod:
        pod.wait_until(lambda: (tmp_path / "checkpoints" / "10").exists())
        pod.processes[victim].kill()
        assert pod.processes[1 - victim].wait(90) not in (0, 2), pod.output(1 - victim)
    assert saved(tmp_path)[0] == 10
