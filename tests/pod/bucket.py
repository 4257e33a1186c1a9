"""Runs a command beside a Cloud Storage emulator: `python -m tests.pod.bucket COMMAND...`, under tests.isolation."""

import logging
import os
import socketserver
import subprocess
import sys

from tests.isolation import require_loopback_only

PORT = 9023
CLIENT = {
    "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{PORT}",
    "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{PORT}",
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    "FSSPEC_GCS": '{"token": "anon"}',
    "FSSPEC_GS": '{"token": "anon"}',
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
}


def start_emulator():
    from gcp_storage_emulator import server

    write_file = server.Response.write_file

    def with_generation(response, *arguments, **options):
        response["x-goog-generation"] = "1"  # TensorStore needs the header, which the emulator leaves out.
        write_file(response, *arguments, **options)

    server.Response.write_file = with_generation
    socketserver.TCPServer.request_queue_size = 128  # It answers one at a time, and hosts send many at once.
    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
    emulator = server.create_server("127.0.0.1", PORT, in_memory=True, default_bucket="bucket")
    emulator.start()
    return emulator


if __name__ == "__main__":
    require_loopback_only()
    emulator = start_emulator()
    try:
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | CLIENT).returncode)
    finally:
        emulator.stop()
