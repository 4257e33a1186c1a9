import hashlib
import json
import subprocess
import sys

import pytest

from mlm_tpu.cache import digest
from tests.isolation import isolated
from tests.support import ROOT

pytestmark = pytest.mark.slow
FILES = 32


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    file = tmp_path_factory.mktemp("bucket") / "report.json"
    scenario = sys.executable, "-m", "tests.readers.bucket_corpus", file
    command = isolated(sys.executable, "-m", "tests.pod.bucket", *scenario)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(file.read_text())


def test_no_step_makes_a_request_for_each_file(report):
    assert all(0 < count < FILES for count in report["requests"].values()), report["requests"]


def test_a_folder_a_glob_and_a_range_give_the_files_in_order(report):
    assert report["folder"] == report["glob"] == report["range"] == [f"x{number:02}.txt" for number in range(FILES)]
    assert "no file is found at gs://bucket/data/x32.txt" in report["past_range"]


def test_the_fingerprint_is_of_each_files_sha256_and_follows_a_change(report):
    hashes = [hashlib.sha256(f"record {number}\n".encode()).hexdigest() for number in range(FILES)]
    first, remembered, changed = report["fingerprints"]
    assert first == remembered == digest([[[value, "text"] for value in hashes], {}, None])
    assert changed != first


def test_snapshots_from_a_listing_notice_a_changed_or_removed_file(report):
    from_listing, from_object = report["versions"]
    assert from_listing == from_object != [None]
    assert "x07.txt changed" in report["changed"]
    assert "x03.txt changed" in report["removed"]


def test_a_cache_in_a_bucket_is_listed_and_only_what_is_named_is_removed(report):
    store, unfinished, _ = report["listing"]["entries"]
    assert store["description"] == "data: 9 records, 99 tokens"
    assert unfinished["bytes"] == len("{}")
    assert "may still be being built" in report["too_recent"]
    assert report["left"] == [f"parts/{0:032x}/part.json", "parts/notes.txt"]
