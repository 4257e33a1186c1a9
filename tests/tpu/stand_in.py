"""A stand-in for gcloud, with one folder per worker; and for uv, sudo and docker on those workers.

Usage: stand_in.py TOOL [ARGUMENT]... The cloud's state is in the folder that STAND_IN_CLOUD names.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

WORKERS = 2
CLOUD = Path(os.environ["STAND_IN_CLOUD"])
RESOURCE = CLOUD / "resource.json"
CALLS = CLOUD / "calls.jsonl"
FAIL_ONCE = CLOUD / "fail once"  # If a test creates this, the next SSH to worker 1 fails.


def worker_homes(workers="all"):
    """The home folders of all workers, or of the first."""
    count = WORKERS if workers == "all" else 1
    return [CLOUD / f"worker{number}" for number in range(count)]


def read_resource():
    return json.loads(RESOURCE.read_text())


def get_state():
    return read_resource()["state"]["state"]


def set_state(state):
    resource = read_resource()
    resource["state"] = {"state": state}
    RESOURCE.write_text(json.dumps(resource))


def power_off():
    """Kill training on every worker, and erase their disks."""
    for home in worker_homes():
        with suppress(OSError):
            pid = int((home / "mlm-tpu" / "pid").read_text())
            os.killpg(os.getpgid(pid), signal.SIGKILL)
        shutil.rmtree(home, ignore_errors=True)


def parse_flags(arguments):
    flags = {}
    for argument in arguments:
        if argument.startswith("--"):
            name, _, value = argument.removeprefix("--").partition("=")
            flags[name] = value
    return flags


def gcloud(*arguments):
    """`gcloud compute tpus GROUP VERB ...`. Every call is recorded."""
    with CALLS.open("a") as calls:
        print(json.dumps(arguments), file=calls)
    verb = arguments[3]
    flags = parse_flags(arguments)
    if verb == "create":
        create(flags["labels"])
    elif not RESOURCE.exists():
        sys.exit("ERROR: NOT_FOUND")
    elif verb == "describe":
        describe()
    elif verb == "delete":
        delete()
    elif get_state() != "ACTIVE":
        sys.exit("ssh: connect to host: timed out")
    elif verb == "scp":
        scp(flags["worker"], source=arguments[4], destination=arguments[5])
    else:
        ssh(flags["worker"], flags["command"])


def create(label):
    assert not RESOURCE.exists(), "ALREADY_EXISTS"
    name, value = label.split("=")
    node = {"labels": {name: value}}
    resource = {"tpu": {"nodeSpec": [{"node": node}]}, "state": {"state": "PROVISIONING"}}
    RESOURCE.write_text(json.dumps(resource))
    for home in worker_homes():
        home.mkdir()


def describe():
    """Print the resource. A new one becomes active after it has been described once."""
    state = get_state()
    print(RESOURCE.read_text())
    if state == "PROVISIONING":
        set_state("ACTIVE")


def delete():
    power_off()
    RESOURCE.unlink()


def scp(workers, source, destination):
    remote_path = destination.partition(":")[2]
    for home in worker_homes(workers):
        shutil.copy(source, home / remote_path)


def ssh(workers, command):
    for number, home in enumerate(worker_homes(workers)):
        if number == 1 and FAIL_ONCE.exists():
            FAIL_ONCE.unlink()
            sys.exit("ssh: connection reset")
        environment = os.environ | {"HOME": str(home), "WORKER": str(number), "PYTHONPATH": ""}
        subprocess.run(["bash", "-c", command], cwd=home, env=environment, check=True)


def preempt():
    """Take the slice away, as the cloud does to a spot slice."""
    set_state("SUSPENDED")
    power_off()


def uv(*arguments):
    """Install nothing. The virtual environment's Python is the script that the test wrote."""
    if arguments[0] == "venv":
        Path("venv/bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(CLOUD / "python", "venv/bin/python")


def sudo(*command):
    os.execvp(command[0], command)


def docker(*arguments):
    """Record the arguments and the TOKEN variable, for the test to check."""
    record = json.dumps([arguments, os.environ.get("TOKEN")])
    (CLOUD / f"docker{os.environ['WORKER']}.json").write_text(record)


TOOLS = {"gcloud": gcloud, "preempt": preempt, "uv": uv, "sudo": sudo, "docker": docker}

if __name__ == "__main__":
    tool, *tool_arguments = sys.argv[1:]
    TOOLS[tool](*tool_arguments)
