import errno
import fcntl

import pytest

from mlm_tpu import UserError
from mlm_tpu.runs.lock import lock_run


def test_a_locked_folder_is_refused_until_it_is_released(tmp_path):
    with lock_run(tmp_path), pytest.raises(UserError, match="A live run is using"), lock_run(tmp_path):
        pass
    with lock_run(tmp_path):
        pass


def test_a_new_folder_goes_again_unless_something_was_written(tmp_path):
    with lock_run(tmp_path / "unused"), lock_run(tmp_path / "used"):
        (tmp_path / "used" / "run.json").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["used"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_without_locks_is_used_without_one(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    with lock_run(tmp_path), lock_run(tmp_path):
        (tmp_path / "run.json").touch()
    assert (tmp_path / "run.json").exists()
