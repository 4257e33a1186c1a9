"""Hosts as users start them: new processes, with XLA's optimizations on. Other tests fork theirs, without."""

import pytest

from tests.support import losses, run_command

pytestmark = [pytest.mark.slow, pytest.mark.every_python]


def test_two_optimized_hosts_resume_on_another_mesh_with_one_hosts_losses(
    undisturbed, arguments, tmp_path, xla_optimizations
):
    first = run_command("launch", *arguments(tmp_path, "train.steps=20", "mesh.fsdp=2"), "--local", 2)
    second = run_command("launch", *arguments(tmp_path), "--local", 2)
    assert "Devices: 2 x cpu on 2 hosts" in first.stdout
    assert "Resuming from step 20" in second.stdout
    for split in ("train", "validation"):
        assert losses(tmp_path, split) == pytest.approx(losses(undisturbed, split), abs=1e-4)
