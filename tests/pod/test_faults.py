import errno
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.commands.export import export_run
from mlm_tpu.distributed import devices, faults, memory
from mlm_tpu.errors import Interrupted
from mlm_tpu.tracking.jsonl import JsonlTracker
from mlm_tpu.training import trainer
from mlm_tpu.training.checkpoints import Checkpoints
from mlm_tpu.training.step import make_train_step
from tests.support import contents, losses, metrics, tiny, tiny_arguments

pytestmark = pytest.mark.slow


@pytest.fixture
def whole(finished):
    return finished()


@pytest.fixture
def stopped(whole, tmp_path):
    """A run with checkpoints of steps 4, 8 and 12, and nothing after them."""
    return shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("hf", "summary.json"))


def test_a_non_finite_step_is_skipped_and_a_run_of_them_stops_training(corpus, tmp_path, monkeypatch):
    def make_overflowing_step(gradient_fn, *others):
        def train_step(state, batch):
            """Steps 3 and 9 onwards meet an overflow."""
            factor = jnp.where((state.step == 2) | (state.step >= 8), jnp.nan, 1)

            def overflowing(*arguments):
                return jax.tree.map(lambda array: array * factor, gradient_fn(*arguments))

            return make_train_step(overflowing, *others)(state, batch)

        return train_step

    monkeypatch.setattr(trainer, "make_train_step", make_overflowing_step)
    with pytest.raises(UserError, match="The last 10 steps had no finite gradient, so training stops at step 18"):
        mlm_tpu.train(tiny(corpus, tmp_path, "train.steps=99", "train.save_every=2", "train.eval_every=1"))
    assert [line["step"] for line in metrics(tmp_path) if line["loss"] is None] == [3, *range(9, 18)]
    assert [line["skipped_steps"] for line in metrics(tmp_path)][:9] == [0, 0, 1, 1, 1, 1, 1, 1, 2]
    validation = losses(tmp_path, "validation")
    assert validation[0] != validation[1] == validation[2] != validation[3]
    assert Checkpoints(tmp_path / "checkpoints").steps()[-1] == 8

    monkeypatch.undo()
    assert mlm_tpu.train(tiny(corpus, tmp_path, "optimizer.lr=1e-3"))["skipped_steps"] == 1


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(checkpoint):
    file = largest_file(checkpoint / "weights")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "a short file": lambda checkpoint: largest_file(checkpoint / "optimizer").write_bytes(b"short"),
    "no position": lambda checkpoint: shutil.rmtree(checkpoint / "position"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_kept_aside_and_the_one_before_resumes(whole, stopped, corpus, capsys, damage):
    DAMAGE[damage](stopped / "checkpoints" / "12")
    mlm_tpu.train(tiny(corpus, stopped))
    assert "resuming from step 8" in capsys.readouterr().err
    assert len(list((stopped / "checkpoints").glob("12.damaged-*"))) == 1
    assert contents(stopped / "hf") == contents(whole / "hf")


def test_if_no_checkpoint_is_sound_nothing_is_touched(stopped, corpus, tmp_path):
    for checkpoint in (stopped / "checkpoints").iterdir():
        flip_a_bit(checkpoint)
    before = contents(stopped)
    with pytest.raises(UserError, match="No earlier one can be read"):
        mlm_tpu.train(tiny(corpus, stopped))
    with pytest.raises(UserError, match="12 is damaged"):
        export_run(str(stopped), str(tmp_path / "hf"), None)
    assert contents(stopped) == before


def test_a_copied_checkpoint_without_orbaxs_marks_is_used_and_kept(stopped, corpus):
    for mark in list(stopped.rglob("commit_success.txt")):
        mark.unlink()
    mlm_tpu.train(tiny(corpus, stopped, "train.steps=13", "train.save_total_limit=null"))
    assert Checkpoints(stopped / "checkpoints").steps() == [4, 8, 12, 13]


def test_a_full_disk_leaves_the_earlier_checkpoints_usable(stopped, corpus, tmp_path):
    private = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    disk, after = tmp_path / "disk", tmp_path / "after"
    disk.mkdir()
    # Room for the run as it is and a few logs, but not for another checkpoint.
    script = """
        run=$1 disk=$2 after=$3; shift 3
        mount -t tmpfs -o size=64m tmpfs "$disk" && cp -r "$run/." "$disk"
        mount -o remount,size=$(($(du -sk "$disk" | cut -f1) + 150))k "$disk"
        "$@"; status=$?; cp -r "$disk" "$after"; exit $status
    """
    command = [sys.executable, "-m", "mlm_tpu", "train", *tiny_arguments(corpus, disk, "train.steps=20")]
    done = subprocess.run(
        [*private, "sh", "-c", script, "sh", stopped, disk, after, *command], capture_output=True, text=True
    )
    assert done.returncode == 2, done.stderr
    assert "step 16 could not be written" in done.stderr
    assert "Traceback" not in done.stderr
    assert contents(after / "checkpoints") == contents(stopped / "checkpoints")
    assert mlm_tpu.train(tiny(corpus, after, "train.steps=20"))["steps"] == 20


def test_a_log_that_meets_the_full_disk_first_lets_the_checkpoint_end(stopped, corpus, monkeypatch):
    log = JsonlTracker.log

    def log_until_full(self, step, *arguments):
        if step > 16:
            raise OSError(errno.ENOSPC, "No space left on device")
        log(self, step, *arguments)

    monkeypatch.setattr(JsonlTracker, "log", log_until_full)
    with pytest.raises(OSError, match="No space left"):
        mlm_tpu.train(tiny(corpus, stopped, "train.steps=20"))
    assert Checkpoints(stopped / "checkpoints").steps()[-1] == 16


@pytest.mark.parametrize("limit", [100_000, 1_000_000], ids=["for the weights", "for the step"])
def test_too_little_memory_is_refused_with_the_settings_to_change(corpus, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(memory, "device_limit", lambda: limit)
    with pytest.raises(UserError, match=r"batch\.accumulate.*mesh\.fsdp"):
        mlm_tpu.train(tiny(corpus, tmp_path, "batch.accumulate=1"))


def test_xlas_own_failure_to_allocate_is_explained():
    with pytest.raises(UserError, match=r"(?s)ran out of memory.*batch\.accumulate"), faults.explained():
        jnp.zeros(1 << 50).block_until_ready()


def pretend_hosts(monkeypatch, hosts):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: hosts)


HALTS = [
    "FAILED_PRECONDITION: The program continuator has halted unexpectedly.",
    "INTERNAL: Core halted unexpectedly: scheckne:\n***\nAn unexpected peer shows up in the launch group",
]


@pytest.mark.parametrize("text", HALTS)
def test_a_halted_tpu_of_a_pod_is_run_again_and_may_be_a_bug(monkeypatch, text):
    pretend_hosts(monkeypatch, 4)
    with pytest.raises(Interrupted, match=r"lost host.*bug") as raised, faults.explained():
        raise jax.errors.JaxRuntimeError(text)
    assert text in str(raised.value)


@pytest.mark.parametrize(("hosts", "text"), [(1, HALTS[0]), (4, "INTERNAL: Mosaic failed to compile TPU kernel")])
def test_what_no_lost_host_can_cause_keeps_its_traceback(monkeypatch, hosts, text):
    pretend_hosts(monkeypatch, hosts)
    with pytest.raises(jax.errors.JaxRuntimeError), faults.explained():
        raise jax.errors.JaxRuntimeError(text)


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        ("INTERNAL: Getting local topologies failed: Error 1: GetKeyValue() timed out with key: cpu/1", Interrupted),
        ("UNAVAILABLE: TPU initialization failed: open(/dev/vfio/0): Device or resource busy", UserError),
    ],
)
def test_a_host_that_never_reports_its_devices_is_not_the_users_mistake(monkeypatch, cause, expected):
    def fail():
        raise RuntimeError(f"Unable to initialize backend 'tpu': {cause}")

    monkeypatch.setattr(jax, "default_backend", fail)
    with pytest.raises(expected, match=re.escape(cause)):
        devices.set_up_platform("auto")
