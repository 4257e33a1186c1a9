import jax
import pytest

from mlm_tpu.commands.load_model import load_on_local_devices
from mlm_tpu.config.schema import MeshConfig
from mlm_tpu.distributed.mesh import Placement, create_mesh
from mlm_tpu.distributed.sharding import shard_weights
from mlm_tpu.inference.model import LoadedModel
from mlm_tpu.inference.runner import Runner
from tests.pod import processes
from tests.support import assert_close

RECORDS = ["A fox.", "The otter", "One moth", "That kettle", "A comet."]


def score_on_all_devices(folder):
    """With the weights on each device, and with the shards that training would have."""
    runner, weights, tokenizer = load_on_local_devices(folder)
    mesh = create_mesh(jax.devices(), MeshConfig(fsdp=2, tensor=2))
    sharded = LoadedModel(Runner(runner.spec, Placement(mesh)), shard_weights(mesh, jax.device_get(weights)), tokenizer)
    devices = len(weights["tokens.embedding"].devices())
    return devices, LoadedModel(runner, weights, tokenizer).score(RECORDS), sharded.score(RECORDS)


@pytest.mark.slow
def test_scores_are_those_of_one_device_with_replicated_or_sharded_weights(exported):
    folder = str(exported("esm"))
    expected = LoadedModel(*load_on_local_devices(folder)).score(RECORDS)
    devices, replicated, sharded = processes.call(score_on_all_devices, folder, devices=4)
    assert devices == 4
    assert_close(replicated, expected, 1e-5)
    assert_close(sharded, expected, 1e-5)
