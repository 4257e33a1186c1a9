"""Stands in for gcloud, with a folder for each worker; and on those workers, for uv, sudo and docker."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

CLOUD, WORKERS = Path(os.environ["STAND_IN_CLOUD"]), 2
ABOUT = CLOUD / "resource.json"


def homes(which="all"):
    return [CLOUD / f"worker{number}" for number in range(WORKERS if which == "all" else 1)]


def set_state(state):
    ABOUT.write_text(json.dumps(json.loads(ABOUT.read_text()) | {"state": {"state": state}}))


def power_off():
    for home in homes():
        with suppress(OSError):
            os.killpg(os.getpgid(int((home / "mlm-tpu" / "pid").read_text())), signal.SIGKILL)
        shutil.rmtree(home, ignore_errors=True)


def gcloud(*arguments):
    with (CLOUD / "calls.jsonl").open("a") as calls:
        print(json.dumps(arguments), file=calls)
    verb, flags = arguments[3], dict(a[2:].partition("=")[::2] for a in arguments if a.startswith("--"))
    if verb == "create":
        assert not ABOUT.exists(), "ALREADY_EXISTS"
        node = {"labels": dict([flags["labels"].split("=")])}
        ABOUT.write_text(json.dumps({"tpu": {"nodeSpec": [{"node": node}]}, "state": {"state": "PROVISIONING"}}))
        for home in homes():
            home.mkdir()
        return None
    if not ABOUT.exists():
        return "ERROR: NOT_FOUND"
    state = json.loads(ABOUT.read_text())["state"]["state"]
    if verb == "describe":
        print(ABOUT.read_text())
        return set_state("ACTIVE") if state == "PROVISIONING" else None
    if verb == "delete":
        power_off()
        return ABOUT.unlink()
    if state != "ACTIVE":
        return "ssh: connect to host: timed out"
    for home in homes(flags["worker"]):
        if verb == "scp":
            shutil.copy(arguments[4], home / arguments[5].partition(":")[2])
        elif home.name == "worker1" and (CLOUD / "fail once").exists():
            (CLOUD / "fail once").unlink()
            return "ssh: connection reset"
        else:
            variables = os.environ | {"HOME": str(home), "WORKER": home.name[-1], "PYTHONPATH": ""}
            subprocess.run(["bash", "-c", flags["command"]], cwd=home, env=variables, check=True)


def preempt():
    set_state("SUSPENDED")
    power_off()


def uv(*arguments):
    """Its environment's Python is ours, behind the test's own script."""
    if arguments[0] == "venv":
        Path("venv/bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(CLOUD / "python", "venv/bin/python")


def sudo(*command):
    os.execvp(command[0], command)


def docker(*arguments):
    print(json.dumps([arguments, os.environ.get("TOKEN")]))


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](*sys.argv[2:]))
