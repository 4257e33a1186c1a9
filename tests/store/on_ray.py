"""Builds the parts of FOLDER/*.txt on a local Ray cluster of two nodes, and kills one node in the middle of a part.

Ray asks a cloud's metadata address what machine it is on, so this runs only in a network namespace of its own.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mlm_tpu import UserError
from mlm_tpu.cache import Cache
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.store.building.builder import PartBuilder
from mlm_tpu.store.building.workers import Workers
from mlm_tpu.tokenization.loading import load_tokenizer
from tests.isolation import require_loopback_only

NODE = {"num_cpus": 1, "object_store_memory": 80 << 20, "include_dashboard": False, "include_log_monitor": False}


def build(folder, cache, address, hook="hook.py"):
    corpus = Corpus("key", sorted(folder.glob("*.txt")), ReadingOptions(transform=f"{folder / hook}:f"))
    return PartBuilder(corpus, load_tokenizer("protein"), Cache(cache), Workers(ray_address=address)).parts()


def lose_a_node(cluster, node, folder):
    """Once its worker is in the middle of a part."""
    deadline = time.monotonic() + 240
    while not list(folder.glob("*.stalled")) and time.monotonic() < deadline:
        time.sleep(0.05)
    cluster.remove_node(node, allow_graceful=False)
    assert list(folder.glob("*.stalled"))


def main(folder):
    from ray.cluster_utils import Cluster

    with pytest.raises(UserError, match=r"Ray cluster at 127.0.0.1:1 cannot be joined"):
        build(folder, folder / "cache", "127.0.0.1:1")

    quick_detection = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    cluster = Cluster(True, head_node_args=NODE | {"_system_config": quick_detection})
    try:
        os.environ["STALL"] = "1"  # for the workers of this node alone
        doomed_node = cluster.add_node(**NODE)
        del os.environ["STALL"]
        with ThreadPoolExecutor() as threads:
            loss = threads.submit(lose_a_node, cluster, doomed_node, folder)
            build(folder, folder / "cache", cluster.address)
            loss.result()

        # This path is another folder for a process with another working directory, as a local disk is on another node.
        os.chdir(folder)
        with pytest.raises(UserError, match=r"^The Ray node .* does not see the cache .*\nSet data.cache_dir"):
            build(folder, Path("/proc/self/cwd/private"), cluster.address)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    require_loopback_only()
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory() as short_path:  # Ray's sockets are in it, and their paths have a limit.
        os.environ |= {"RAY_TMPDIR": short_path, "HOME": short_path}
        main(Path(sys.argv[1]))
