import uuid

import pytest
from upath import UPath

from mlm_tpu import storage


@pytest.fixture(params=["disk", "fsspec"])
def root(request, tmp_path):
    return tmp_path if request.param == "disk" else UPath(f"memory://{uuid.uuid4().hex}")


def test_moving_and_removing_take_brackets_as_a_name_and_not_as_a_pattern(root):
    for run in ("run[1]", "run1"):
        for name in ("4/weights/a", "4/b", "40/b"):
            storage.write_text(root / run / name, run)

    storage.move(root / "run[1]" / "4", root / "earlier[1]" / "4")
    storage.remove(root / "run[1]" / "40")
    storage.remove(root / "absent")

    assert [(root / "earlier[1]" / name).read_text() for name in ("4/weights/a", "4/b")] == ["run[1]"] * 2
    assert not any((root / "run[1]" / name).exists() for name in ("4/weights/a", "4/b", "40/b"))
    assert all((root / "run1" / name).exists() for name in ("4/weights/a", "4/b", "40/b"))
