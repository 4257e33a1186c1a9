"""The `launch` command against the stand-in cloud, with the real agent and job.sh as processes on its hosts."""

import json
import shlex
import sys
import time
from contextlib import suppress

import psutil
import pytest
import tensorstore
import yaml

import mlm_tpu
from mlm_tpu.commands import launch_checks
from mlm_tpu.tpu.launching import startup
from mlm_tpu.tpu.local import free_address
from tests.support import ROOT, TINY, losses, tiny, write_lines
from tests.tpu.stand_in import rest_apis
from tests.tpu.stand_in.clocks import FastClock
from tests.tpu.stand_in.cloud import Cloud
from tests.tpu.stand_in.gcloud import Gcloud, Laptop
from tests.tpu.stand_in.process_hosts import ProcessHost, install_tools
from tests.tpu.stand_in.world import connect_launcher

NASTY = 'it\'s $(touch pwned) `x` "q" \\ ;\nline'
LAUNCH = ["launch", TINY, "data.train=gs://b/text", "output_dir=gs://b/My run's", "--tpu=v5e-16", "--zone=z"]
LOOP_FOR_EVER = "while sleep 0.1; do :; done"


class Stage:
    """The stand-in cloud, and what a test needs to steer it."""

    def __init__(self, folder):
        self.folder = folder
        self.run = folder / "bucket" / "My run's"
        self.clock = FastClock()
        self.laptop = Laptop()
        self.api_address = None
        self.host_calls = []
        self.cloud = Cloud(self.clock, lambda resource, number: ProcessHost(folder, self.api_address, resource, number))
        self.gcloud = Gcloud(self.cloud, lambda: self.laptop)
        install_tools(folder)

    def answer_host(self, method, url, body):
        self.host_calls.append((method, url, body))
        return rest_apis.answer(self.cloud, self.folder / "bucket", method, url, body)

    def trains_with(self, *lines):
        write_lines(self.folder / "python", ["#!/bin/bash", *lines]).chmod(0o755)

    def press_ctrl_c_once_logged(self, text):
        def press():
            if text in "".join(log.read_text() for log in self.folder.glob("worker1/disk/log")):
                raise KeyboardInterrupt

        self.clock.between_polls = press

    def wait_for_deletion(self):
        deadline = time.monotonic() + 60
        self.clock.between_polls = lambda: None
        while self.cloud.resources:
            assert time.monotonic() < deadline
            self.clock.sleep(60)


@pytest.fixture
def stage(tmp_path, monkeypatch):
    stage = Stage(tmp_path / "cloud")
    connect_launcher(monkeypatch, stage.clock, stage.gcloud, stage.folder / "bucket")
    monkeypatch.setattr(startup, "_TICK_SECONDS", 0.1)
    monkeypatch.setattr(launch_checks, "check_in_cloud", lambda config, tpu_slice: None)
    stage.cloud.suspending_seconds = 30
    with rest_apis.serving(stage.answer_host) as stage.api_address:
        yield stage
        for resource in stage.cloud.created:
            for host in resource.hosts:
                host.power_off()


@pytest.mark.slow
def test_a_preempted_slice_is_made_again_and_the_run_ends_as_if_it_never_was(stage, command, corpus, tmp_path):
    write_lines(tmp_path / "own" / "words.py", ["NEW = 'fox'"])
    hook = write_lines(
        tmp_path / "hook.py", ["from own.words import NEW", "def f(text): return text.replace('moth', NEW)"]
    )
    transform = f"data.transform={hook}:f"
    mlm_tpu.train(tiny(corpus, tmp_path / "expected", transform))
    # The bucket is a folder here, and the workers are told of one another as a pod's would find out.
    here = shlex.join([f"data.train={corpus}", f"output_dir={stage.run}", "train.platform=cpu", "cluster.processes=2"])
    slowed = "import time, mlm_tpu.training.compiling as p, mlm_tpu.cli.app as a; assert 'worker' in a.__file__; "
    slowed += (
        "call = p.CompiledStep.__call__; p.CompiledStep.__call__ = lambda *x: time.sleep(0.4) or call(*x); a.main()"
    )
    stage.trains_with(
        f"export JAX_COORDINATOR_BIND_ADDRESS={free_address()}",
        f'exec {sys.executable} -c "{slowed}" "${{@:3}}" {here} '
        "cluster.process_id=$WORKER cluster.coordinator=$JAX_COORDINATOR_BIND_ADDRESS",
    )
    heartbeats = set()

    def preempt_once():
        time.sleep(0.5)  # Polls would take the cores from training.
        heartbeats.update(file.parts[-4] for file in stage.folder.glob("worker*/disk/job/heartbeat"))
        if (stage.run / "checkpoints" / "4").exists() and hook.exists():
            hook.unlink()  # The workers have their own copy.
            stage.cloud.slice.preempt()

    stage.clock.between_polls = preempt_once
    printed = command(*LAUNCH, transform, "--spot").out
    assert stage.gcloud.verbs("create", "delete") == ["create", "delete"] * 2, printed
    assert "Resuming from step" in printed
    assert printed.count("The model is in") == 1
    assert losses(stage.run) == pytest.approx(losses(tmp_path / "expected"), abs=1e-4)
    assert heartbeats == {"worker0", "worker1"}


@pytest.mark.parametrize(("status", "ours", "starts"), [(0, 0, 1), (2, 2, 1), (1, 2, 1), (75, 75, 3)])
@pytest.mark.slow
def test_only_an_interruption_is_retried_and_the_slice_always_goes(stage, command, status, ours, starts):
    stage.trains_with('echo "<$TOKEN>"', 'echo "$TOKEN" > $CLOUD/token$WORKER', f"exit {status}")
    variables = json.dumps({"TOKEN": NASTY, "UV_INDEX": "mirror"})
    printed = command(*LAUNCH, "launch.retries=2", f"launch.env={variables}", status=ours).out
    assert (stage.folder / "token0").read_text() == f"{NASTY}\n"
    assert (stage.folder / "index0").read_text() == "mirror\n"
    assert stage.gcloud.verbs("create", "scp", "delete") == ["create", *["scp"] * starts, "delete"]
    assert not stage.cloud.resources

    # The first host's log is followed. After a failure, that of the host with the cause is shown too.
    assert printed.splitlines().count("<***>") == starts * (2 if status else 1)
    stored_logs = [log.read_text() for log in stage.run.glob("logs/*/host-0.log")]
    assert stored_logs == ["Installing the packages ...\n<***>\n"] * starts
    shared = [printed, stage.gcloud.commands, stage.cloud.created[0].flags, stage.host_calls]
    assert "pwned" not in repr(shared)


def test_training_outlives_the_laptop_and_another_login_attaches_and_stops_it(stage, command):
    stage.trains_with("trap 'touch $CLOUD/saved$WORKER; exit 75' TERM", "echo step 1", LOOP_FOR_EVER)
    stage.press_ctrl_c_once_logged("step 1")
    stage.cloud.hosts_may_delete = False
    warnings = command(*LAUNCH, status=130).err
    assert "is billed" in warnings
    assert "'tpu.nodes.get' denied" in warnings
    assert "'tpu.nodes.get' denied" in (stage.folder / "worker0" / "journal").read_text()
    assert not list(stage.folder.glob("worker*/home/*/*.tar.gz"))

    stage.cloud.has_os_login = True
    stage.laptop = Laptop(user="grace")
    assert "earlier config" in command(*LAUNCH, "seed=1", status=130).err
    assert command(*LAUNCH, "--status").out.endswith("ACTIVE, training: running\nstep 1\n")
    assert "step 1" in command(*LAUNCH, "--logs").out
    assert stage.gcloud.verbs("create", "scp", "delete") == ["create", "scp"]

    stage.clock.between_polls = lambda: None
    command(*LAUNCH, "--stop")
    assert len(list(stage.folder.glob("saved*"))) == 2
    assert "does not exist" in command(*LAUNCH, "--status").out
    assert "step 1" in command(*LAUNCH, "--logs").out


@pytest.mark.slow
def test_a_slice_deletes_itself_after_a_run_that_logs_on_but_makes_no_progress(stage, command, monkeypatch):
    monkeypatch.setattr(startup, "_SAVE_SECONDS", 0.5)
    stage.trains_with(
        "trap '' TERM",
        "(trap '' TERM; exec sleep 1000) & echo $! > $CLOUD/child$WORKER",
        'touch "$MLM_TPU_HEARTBEAT_FILE"',
        "while sleep 0.1; do echo 'Training: 5%, 30 s so far'; done",
    )
    stage.press_ctrl_c_once_logged("so far")
    command(*LAUNCH, "launch.stall_minutes=0.05", status=130)

    def stored_reports():
        return [json.loads(file.read_text()) for file in stage.run.glob("logs/*/*.json")]

    deadline = time.monotonic() + 60
    while [report.get("status") for report in stored_reports()] != [137, 137]:
        assert time.monotonic() < deadline, stored_reports()
        time.sleep(0.1)
    assert [report["stop_reason"] for report in stored_reports()] == ["hung", "hung"]
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((stage.folder / "child0").read_text())).status() == psutil.STATUS_ZOMBIE

    assert not any(method == "DELETE" for method, _, _ in stage.host_calls)
    stage.cloud.slice.hosts[1].pretend_idle_for(startup._IDLE_SECONDS)
    stage.wait_for_deletion()
    assert stage.gcloud.verbs("delete") == []


@pytest.mark.slow
def test_a_kept_slice_runs_the_next_launch_and_can_run_an_image(stage, command):
    stage.trains_with("exit 2")
    command(*LAUNCH, "--keep", status=2)
    command(*LAUNCH, "--keep", f"launch.image={NASTY}", f"launch.env={json.dumps({'TOKEN': NASTY})}")
    token, *arguments, _ = (stage.folder / "docker-run0").read_text().split("\0")
    assert (arguments[-3:], token) == ([NASTY, "train", "config.yaml"], NASTY)
    assert "--env=MLM_TPU_HEARTBEAT_FILE" in arguments
    assert (stage.folder / "docker-rm0").exists()
    assert stage.gcloud.verbs("create", "delete") == ["create"]


def test_a_slice_of_the_first_release_is_not_attached_to_but_is_stopped_with_a_save(stage, command):
    [create] = [line for line in command(*LAUNCH, "--dry-run").out.splitlines() if " create " in line]
    name = shlex.split(create)[5]
    flags = {"accelerator-type": "v5litepod-16", "labels": f"mlm-tpu-run={name[-10:]}", "startup-script": ""}
    stage.cloud.create(("p", "z", name), flags)
    stage.clock.sleep(600)
    for host in stage.cloud.slice.hosts:
        host.ssh("someone", "echo 'echo $1 in $(basename $PWD) > $CLOUD/saved$WORKER' > mlm-tpu-worker.sh")

    assert "another release" in command(*LAUNCH, status=2).err
    assert "ACTIVE" in command(*LAUNCH, "--status").out
    command(*LAUNCH, "--stop")
    assert [file.read_text() for file in stage.folder.glob("saved*")] == ["stop in someone\n"] * 2
    assert not stage.cloud.resources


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
        "mesh.fsdp=7",
        "launch.gcloud_flags=[--node-id=mine]",
        "launch.gcloud_flags=[--metadata=startup-script=true]",
        "launch.gcloud_flags=[--tags, a]",
        "launch.gcloud_flags=[--tags a]",
        "launch.gcloud_flags=[--spot]",
        "launch.gcloud_flags=[--internal-ips]",
        "--zone=us-west4",
        "model.init_from=runs/a@100",
        "tokenizer.source=gs://b/tokenizer",
        "evaluations=[{name: e, kind: linear_probe, path: gs://b/test.csv, train: train.csv, label: y}]",
        "evaluations=[{name: e, kind: variants, path: gs://b/v.csv, wild_type: wt.fasta, label: y}]",
    ],
)
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_what_cannot_work_is_refused_before_any_command(stage, command, override, flags):
    command(*LAUNCH, override, *flags, status=2)
    assert not stage.gcloud.commands


@pytest.mark.parametrize("flag", ["--dry-run", "--gke", "--local=2"])
def test_a_config_that_only_evaluates_is_refused(stage, command, flag):
    evaluations = "evaluations=[{name: e, kind: minimal_pairs, path: gs://b/pairs.csv, column: a, pair: b}]"
    printed = command(*LAUNCH, "data.train=null", evaluations, "launch.image=host/image", flag, status=2)
    assert "data.train is not set" in printed.err


@pytest.mark.parametrize("flag", ["--dry-run", "--gke"])
def test_fine_tuning_a_step_of_a_run_in_a_bucket_passes_the_checks_that_need_no_cloud(stage, command, flag):
    settings = ["data.train=gs://b/train.csv", "output_dir=gs://b/tuned", "model.init_from=gs://b/run@100"]
    command("launch", "finetune", *settings, "launch.image=host/image", "--tpu=v5e-4", "--zone=us-west4-a", flag)


@pytest.mark.parametrize(
    ("arguments", "is_warned"),
    [(["--tpu=v5e-32"], False), (["--tpu=v5e-64"], True), (["--tpu=v5e-64", "launch.internal_ips=true"], False)],
)
def test_more_hosts_than_the_usual_quota_of_addresses_are_a_warning(stage, command, arguments, is_warned):
    assert ("launch.internal_ips" in command(*LAUNCH, "--dry-run", *arguments).err) == is_warned


@pytest.mark.parametrize("name", ["a#b", "a?b", "a|b", "100%", "a%b", "a%20b", "a run's [é]+&"])
def test_an_output_dir_is_refused_just_when_tensorstore_cannot_parse_it(stage, command, name):
    output_dir = f"gs://bucket/{name}"
    try:
        tensorstore.KvStore.Spec({"driver": "ocdbt", "base": f"memory://{name}/checkpoints"})
        status = 0
    except ValueError:
        status = 2
    command(*LAUNCH, "--dry-run", f"output_dir={json.dumps(output_dir)}", status=status)


def test_a_failed_check_of_the_cloud_requests_no_slice(stage, command, monkeypatch):
    def refuse(config, tpu_slice):
        raise mlm_tpu.UserError(f"Not on {tpu_slice}.")

    monkeypatch.setattr(launch_checks, "check_in_cloud", refuse)
    assert "Not on v5e-16." in command(*LAUNCH, status=2).err
    assert not stage.cloud.created


def test_a_dry_run_prints_every_command_and_runs_none(stage, command):
    flags = "launch.gcloud_flags=['--tags=a b', --labels=team=x]"
    printed = command(*LAUNCH, "--dry-run", "--spot", "--project=a b", flags).out
    lines = [shlex.split(line) for line in printed.splitlines()]
    assert [line[4] for line in lines] == ["describe", "create", "scp", "ssh", "ssh", "ssh", "ssh", "delete"]
    assert {"--accelerator-type=v5litepod-16", "--spot", "--project=a b", "--tags=a b"} <= set(lines[1])
    [labels] = [flag for flag in lines[1] if flag.startswith("--labels=")]
    assert labels.startswith("--labels=team=x,mlm-tpu-run=")
    assert not stage.gcloud.commands


def test_gke_prints_a_manifest_alone_and_needs_no_zone(stage, command):
    arguments = [*LAUNCH[:-1], "--gke", "launch.image=i"]
    assert [document["kind"] for document in yaml.safe_load_all(command(*arguments).out)] == ["ConfigMap", "JobSet"]
    assert not command(*arguments, "mesh.fsdp=7", status=2).out
    assert not command(*arguments, "output_dir=runs/a", status=2).out
    assert not stage.gcloud.commands
