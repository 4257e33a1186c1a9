import pytest

from mlm_tpu import load_config


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "my.yaml").write_text(text, encoding="utf-8")
        return load_config(tmp_path / "my.yaml", overrides)

    return load
