import pytest

from tests.hf.upload_hub import UploadHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with UploadHub().logged_in(monkeypatch, tmp_path) as hub:
        yield hub
