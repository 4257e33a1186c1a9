"""Which steps a folder of checkpoints holds. It needs no JAX, so that planning a run can ask."""

from mlm_tpu import storage


def complete_steps(folder: storage.Location) -> list[int]:
    """On a disk, Orbax names a folder after its step once it is complete. In a bucket it adds a file."""
    paths = [path for path in storage.children(folder) if path.name.isdecimal()]
    if storage.is_remote(folder):
        paths = [path for path in paths if (path / "commit_success.txt").exists()]
    return sorted(int(path.name) for path in paths)
