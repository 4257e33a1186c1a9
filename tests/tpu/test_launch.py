import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import mlm_tpu
from mlm_tpu.tpu import launcher
from mlm_tpu.tpu.gcloud import Resource
from mlm_tpu.tpu.local import free_address
from tests.isolation import isolated
from tests.support import ROOT, TINY, losses, run_command, tiny, tiny_arguments, write_lines

NASTY = 'it\'s $(touch pwned) `x` "q" \\ ;\nline'
LAUNCH = ["launch", TINY, "data.train=gs://b/text", "output_dir=gs://b/My run's", "--tpu=v5e-16", "--zone=z"]


class Cloud:
    def __init__(self, folder):
        self.folder = folder
        for tool in ("gcloud", "uv", "sudo", "docker", "preempt"):
            script = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("stand_in.py")), tool])
            write_lines(folder / "bin" / tool, ["#!/bin/sh", f'exec {script} "$@"']).chmod(0o755)

    def trains_with(self, *lines):
        write_lines(self.folder / "python", ["#!/bin/bash", *lines]).chmod(0o755)

    def calls(self, *verbs):
        lines = (self.folder / "calls.jsonl").read_text().splitlines()
        return [call[3] for call in map(json.loads, lines) if call[3] in verbs]


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    cloud = Cloud(tmp_path / "cloud")
    monkeypatch.setenv("PATH", f"{cloud.folder}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_CLOUD", str(cloud.folder))
    monkeypatch.setattr(launcher, "POLL_SECONDS", 0.2)
    yield cloud
    subprocess.run(["gcloud", "compute", "tpus", "queued-resources", "delete"], capture_output=True)


def between_polls(monkeypatch, action):
    monkeypatch.setattr(launcher, "time", SimpleNamespace(sleep=lambda seconds: action() or time.sleep(seconds)))


@pytest.mark.slow
def test_a_preempted_slice_is_made_again_and_the_run_ends_as_if_it_never_was(
    cloud, command, corpus, tmp_path, monkeypatch
):
    write_lines(tmp_path / "own" / "words.py", ["NEW = 'fox'"])
    hook = write_lines(
        tmp_path / "hook.py", ["from own.words import NEW", "def f(text): return text.replace('moth', NEW)"]
    )
    transform = f"data.transform={hook}:f"
    run = tmp_path / "bucket"
    mlm_tpu.train(tiny(corpus, tmp_path / "expected", transform))
    # The bucket is a folder here, and the workers are told of one another as a pod's would find out.
    here = f"data.train={corpus} output_dir={run} train.platform=cpu cluster.processes=2 cluster.process_id=$WORKER"
    slowed = "import time, mlm_tpu.training.compiling as p, mlm_tpu.cli.app as a; assert 'worker' in a.__file__; "
    slowed += (
        "call = p.CompiledStep.__call__; p.CompiledStep.__call__ = lambda *x: time.sleep(0.4) or call(*x); a.main()"
    )
    cloud.trains_with(
        f"export JAX_COORDINATOR_BIND_ADDRESS={free_address()}",
        f'exec {sys.executable} -c "{slowed}" "${{@:3}}" {here} cluster.coordinator=$JAX_COORDINATOR_BIND_ADDRESS',
    )

    def preempt_once():
        if (run / "checkpoints" / "4").exists() and hook.exists():
            hook.unlink()  # The workers have their own copy.
            subprocess.run(["preempt"], check=True)

    between_polls(monkeypatch, preempt_once)
    printed = command(*LAUNCH, transform, "--spot").out
    assert cloud.calls("create", "delete") == ["create", "delete"] * 2, printed
    assert "Resuming from step" in printed
    assert printed.count("The model is in") == 1
    assert losses(run) == pytest.approx(losses(tmp_path / "expected"), abs=1e-4)


@pytest.mark.parametrize(("status", "ours", "starts"), [(0, 0, 1), (2, 2, 1), (1, 2, 1), (75, 75, 3)])
@pytest.mark.slow
def test_only_an_interruption_is_retried_and_the_slice_always_goes(cloud, command, status, ours, starts):
    cloud.trains_with('echo "<$TOKEN>"', f'echo "$TOKEN" > {cloud.folder}/token$WORKER', f"exit {status}")
    printed = command(*LAUNCH, "launch.retries=2", f"launch.env={json.dumps({'TOKEN': NASTY})}", status=ours).out
    assert (cloud.folder / "token0").read_text() == f"{NASTY}\n"
    assert printed.splitlines().count("<***>") == starts
    assert "pwned" not in printed
    assert cloud.calls("create", "scp", "delete") == ["create", *["scp"] * starts, "delete"]
    assert "pwned" not in (cloud.folder / "calls.jsonl").read_text()


def test_training_outlives_the_laptop_which_attaches_again_and_stops_it(cloud, command, monkeypatch):
    cloud.trains_with(
        f"trap 'touch {cloud.folder}/saved$WORKER; exit 75' TERM", "echo step 1", "while sleep 0.1; do :; done"
    )

    def close_the_lid():
        if "step 1" in "".join(log.read_text() for log in cloud.folder.glob("worker1/mlm-tpu/log")):
            raise KeyboardInterrupt

    between_polls(monkeypatch, close_the_lid)
    assert "is billed" in command(*LAUNCH, status=130).err
    assert "earlier config" in command(*LAUNCH, "seed=1", status=130).err
    assert command(*LAUNCH, "--status").out.endswith("ACTIVE, training: running\nstep 1\n")
    assert "step 1" in command(*LAUNCH, "--logs").out
    assert cloud.calls("create", "scp", "delete") == ["create", "scp"]
    command(*LAUNCH, "--stop")
    assert len(list(cloud.folder.glob("saved*"))) == 2
    assert "does not exist" in command(*LAUNCH, "--status").out


@pytest.mark.slow
def test_a_kept_slice_runs_the_next_launch_and_can_run_an_image(cloud, command):
    cloud.trains_with("exit 2")
    command(*LAUNCH, "--keep", status=2)
    command(*LAUNCH, "--keep", f"launch.image={NASTY}", f"launch.env={json.dumps({'TOKEN': NASTY})}")
    arguments, token = json.loads((cloud.folder / "docker0.json").read_text())
    assert (arguments[-3:], token) == ([NASTY, "train", "config.yaml"], NASTY)
    assert cloud.calls("create", "delete") == ["create"]


@pytest.mark.slow
def test_a_start_that_missed_a_worker_is_made_again(cloud, command):
    cloud.trains_with(
        f"touch {cloud.folder}/started$WORKER",
        f"timeout 20 sh -c 'until [ -e {cloud.folder}/started1 ]; do sleep 0.1; done'",
    )
    (cloud.folder / "fail once").touch()
    command(*LAUNCH)


def test_a_resource_of_someone_elses_is_never_touched(cloud, command):
    (cloud.folder / "resource.json").write_text('{"state": {"state": "SUSPENDED"}}')
    for flags in ([], ["--stop"]):
        assert "not made by this command" in command(*LAUNCH, *flags, status=2).err
    assert not cloud.calls("create", "ssh", "delete")


@pytest.mark.parametrize(
    "override",
    [
        "output_dir=runs/a",
        "data.test=a.txt",
        "data.cache_dir=a",
        f"model.init_from={ROOT}",
        "data.transform=mine:f",
        "tokenizer.source=absent.json",
        "--tpu=v7-8",
    ],
)
def test_what_the_workers_could_not_reach_is_refused_before_any_command(cloud, command, override):
    command(*LAUNCH, override, status=2)
    assert not (cloud.folder / "calls.jsonl").exists()


def test_a_dry_run_prints_every_command_and_runs_none(cloud, command):
    lines = [shlex.split(line) for line in command(*LAUNCH, "--dry-run", "--spot", "--project=a b").out.splitlines()]
    assert [line[4] for line in lines] == ["describe", "create", "scp", "ssh", "ssh", "delete"]
    assert {"--accelerator-type=v5litepod-16", "--spot", "--project=a b"} <= set(lines[1])
    assert not (cloud.folder / "calls.jsonl").exists()


@pytest.mark.slow
def test_the_real_gcloud_parses_every_command(tmp_path):
    real = shutil.which("gcloud", path=f"{sys.prefix}/tools/bin")
    if not real:
        pytest.skip("needs gcloud, which `make tools` installs")
    settings = "launch={tpu: v6e-8, zone: z, project: p, service_account: a, network: n, subnetwork: s}"
    spot, reserved = (
        Resource(mlm_tpu.load_config("demo", [settings, f"launch.{kind}=true"]).launch, "gs://b/r")
        for kind in ("spot", "reserved")
    )
    commands = [
        spot.describe(),
        spot.create(),
        reserved.create(),
        spot.upload(TINY),
        spot.start(),
        spot.ask("0", "poll", "0"),
        spot.delete(),
    ]
    variables = os.environ | {"CLOUDSDK_CONFIG": str(tmp_path), "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false"}
    variables |= {"CLOUDSDK_PYTHON": str(Path(real).with_name("python"))}

    def complaint(command):
        return subprocess.run(isolated(real, *command[1:]), env=variables, capture_output=True, text=True).stderr

    assert "unrecognized arguments" in complaint([*spot.create(), "--misspelt"])
    for command in commands:  # It asks for an account only once it has understood the command.
        assert "active account" in complaint(command)


@pytest.mark.slow
@pytest.mark.every_python
def test_local_processes_train_together_without_the_cache_that_would_hang_them(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "programs"))
    arguments = tiny_arguments(corpus, tmp_path, "train.steps=2")
    assert run_command("launch", *arguments, "--local", 2).stdout.count("Devices: 2 x cpu on 2 hosts") == 1
    assert len(losses(tmp_path)) == 2
    assert not list(tmp_path.glob("programs/*"))
