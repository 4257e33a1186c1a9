import json
from types import SimpleNamespace

import pytest
from jax._src import hardware_utils

from mlm_tpu import UserError
from mlm_tpu.distributed import cluster
from tests.pod import patches
from tests.pod.processes import run
from tests.support import sentences, tiny_arguments, write_lines

EVALUATIONS = "evaluations=[{{name: pairs, kind: minimal_pairs, path: {tmp}/pairs.csv, column: good, pair: bad}}]"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "The hosts differ in seed: host 0 has 0, and host 1 has 1"),
        ("data.train={tmp}/other.txt", "The hosts differ in the content of data.train"),
        ("data.train={tmp}/absent.txt", "Host 1: data.train: no file is found"),
        (EVALUATIONS.replace("pairs.csv", "other.csv"), "The hosts differ in the content of the evaluation pairs"),
        ("output_dir={tmp}/elsewhere", "Host 1 does not see what host 0 writes"),
    ],
)
def test_hosts_that_disagree_all_stop_before_the_first_step(corpus, tmp_path, override, message):
    write_lines(tmp_path / "other.txt", sentences(400, seed=1))
    write_lines(tmp_path / "pairs.csv", ["good,bad", "a fox,fox a"])
    write_lines(tmp_path / "other.csv", ["good,bad", "a moth,moth a"])
    arguments = tiny_arguments(corpus, tmp_path / "run", EVALUATIONS.format(tmp=tmp_path))
    own = {1: [override.format(tmp=tmp_path)]}
    for output in run(arguments, 2, 2, hosts=2, own=own, patches=[patches.impatient]):
        assert message in output
        assert "Compiling" not in output


@pytest.mark.slow
@pytest.mark.every_python
def test_hosts_wait_visibly_share_the_tokenizing_and_read_disjoint_rows(corpus, tmp_path):
    arguments = tiny_arguments(
        corpus,
        tmp_path,
        "data.holdout=0",
        "train.epochs=1",
        "data.overlong=truncate",
    )
    watched = patches.impatient, patches.slow_tokenizer, patches.small_pieces, patches.print_examples_read
    outputs = run(arguments, hosts=2, patches=watched)
    assert "Waiting for the first host to build the tokenizer" in outputs[1]
    assert all(f"Tokenizing data.train, share {host + 1} of 2" in outputs[host] for host in (0, 1))
    first, second = ([json.loads(line[5:]) for line in out.splitlines() if line.startswith("read ")] for out in outputs)
    assert len(first) == len(second)
    assert sorted(number for batch in first + second for number in batch) == list(range(400))


@pytest.mark.parametrize(
    ("chips", "variables", "expected"),
    [
        (0, {"TPU_WORKER_HOSTNAMES": "a,b"}, False),
        (4, {}, True),
        (4, {"JAX_PLATFORMS": "cpu"}, False),
        (4, {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, True),
        (1, {"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        (8, {"TPU_SKIP_MDS_QUERY": "1"}, False),
    ],
)
def test_a_pod_is_looked_for_only_on_a_tpu_host_that_may_have_peers(chips, variables, expected, monkeypatch):
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (chips, None))
    monkeypatch.setattr(cluster, "os", SimpleNamespace(environ=variables))
    assert cluster.on_a_pod() is expected


def test_a_file_of_addresses_comes_before_the_variables_and_must_hold_some(monkeypatch, tmp_path):
    file = tmp_path / "addresses"
    variables = {"TPU_PROCESS_ADDRESSES_PATH": str(file), "TPU_WORKER_HOSTNAMES": "a"}
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (4, None))
    monkeypatch.setattr(cluster, "os", SimpleNamespace(environ=variables))
    with pytest.raises(UserError, match="cannot be read"):
        cluster.on_a_pod()
    file.write_text("\n")
    with pytest.raises(UserError, match="is empty"):
        cluster.on_a_pod()
    file.write_text("a:8471,b:8471\n")
    assert cluster.on_a_pod()
