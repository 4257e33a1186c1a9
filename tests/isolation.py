"""Runs commands in a network namespace that has loopback and nothing else.

libtpu, gcloud and the storage clients ask a cloud metadata address by default. In there they cannot.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_UNSHARE = ["unshare", "--net", "--map-root-user"]


def isolated(*command):
    import pytest

    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"]).returncode:
        pytest.skip("needs a network namespace, to keep cloud clients from any cloud")
    return [*_UNSHARE, sys.executable, __file__, *map(str, command)]


def require_loopback_only():
    with open("/proc/self/net/route") as routes:
        if routes.readlines()[1:]:
            sys.exit("This must run in a network namespace of its own.")


if __name__ == "__main__":
    require_loopback_only()
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up_and_running))
    os.execvp(sys.argv[1], sys.argv[1:])
