"""A value of launch.env, or the credentials in a URL, are never printed or stored."""

import pytest

import mlm_tpu
from mlm_tpu.redaction import redact
from tests.support import TINY, contents, tiny_arguments

SECRET = "hf_S3CRETvalue"
URL = f"https://me:{SECRET}@example.com/a.txt"
SLICE = "data.train=gs://b/c", "output_dir=gs://b/r", "--tpu=v5e-8", "--zone=z"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("git+https://me:pw@host/a.git@main", "git+https://***@host/a.git@main"),
        ("a @ https://token@host/a.whl", "a @ https://***@host/a.whl"),
        ("https://me:p/w@d@host/a", "https://***@host/a"),
        ("/folder/https:/me:pw@host/a", "/folder/https:/***@host/a"),
        ("https://host/a?v=2&X-Goog-Signature=abc&token=d#e", "https://host/a?v=2&X-Goog-Signature=***&token=***#e"),
        ("git+ssh://git@host/a.git@main", None),
        ("git+https://host:8080/a.git@main", None),
        ("hf://owner/name@revision", None),
        ("gs://bucket/date=1/part-?.txt from me@example.com", None),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(text, expected):
    assert redact(text) == (expected or text)


@pytest.mark.parametrize(
    "overrides",
    [
        [f"launch.env=HF_TOKEN={SECRET}"],
        [f"launch.env.HF_TOKEN={SECRET}"],
        [f"launch.env:{SECRET}"],
        [f"launch.env={{HF_TOKEN: {SECRET}, B: }}"],
        [f"launch.env={{HF_TOKEN:{SECRET}}}"],
        [f"launch.env={{HF_TOKEN: [{SECRET}]}}"],
        [f"launch.env={{HF_TOKEN: *{SECRET}}}"],
        ["launch.env={HF_TOKEN:", f"{SECRET}}}"],
        [f"launch.envs={{HF_TOKEN: {SECRET}}}"],
        [f"HF_TOKEN={SECRET}"],
        [f"launch={{env: {{HF_TOKEN: {SECRET}}}, retries: many}}"],
        [f"launch={{env: A=b, HF_TOKEN={SECRET}}}"],
        [f"launch.packages={URL}"],
        [f"launch.packages=[[{'x' * 170}, '{URL}']]"],
        *([f"{key}={URL}"] for key in ("data.train", "output_dir", "tokenizer.source", "model.init_from")),
        [f"data.train=https://example.com/a.txt?token={SECRET}"],
    ],
)
def test_a_refused_override_does_not_show_the_secret(command, corpus, tmp_path, overrides):
    printed = command("plan", *tiny_arguments(corpus, tmp_path, *overrides), status=2)
    assert SECRET not in printed.out + printed.err


@pytest.mark.parametrize(
    "text",
    [
        f"launch:\n  env: [HF_TOKEN={SECRET}]",
        f"launch:\n  env:\n    HF_TOKEN={SECRET}",
        f"launch:\n  env:\n    HF_TOKEN: !{SECRET}!a",
        f"launch:\n  env:\n    HF_TOKEN: '{SECRET}",
        f"env:\n  HF_TOKEN: {SECRET}",
        f"extends: {URL}",
    ],
)
def test_a_refused_file_does_not_show_the_secret(tmp_path, text):
    (tmp_path / "my.yaml").write_text(f"data.train: a\n{text}")
    with pytest.raises(mlm_tpu.UserError) as refusal:
        mlm_tpu.load_config(tmp_path / "my.yaml")
    assert SECRET not in str(refusal.value)


def test_neither_a_dry_run_nor_a_printed_config_nor_a_misplaced_override_shows_it(command):
    secrets = f"launch.env={{HF_TOKEN: {SECRET}}}", f"launch.packages=['{URL}']"
    outputs = [
        *command("launch", TINY, *secrets, "data.train=a", "--local=2", "--dry-run"),
        *command("launch", TINY, *secrets, *SLICE, "--dry-run"),
        *command("plan", secrets[0], status=2),
        *command("embed", "model", "file", secrets[0], status=2),
        repr(mlm_tpu.load_config("demo", secrets)),
    ]
    assert "launch.env=***" in outputs[0]
    assert SECRET not in "".join(outputs)


@pytest.mark.slow
def test_a_run_stores_neither_and_its_stored_config_asks_for_the_packages_again(command, finished):
    folder = finished(f"launch.env={{HF_TOKEN: {SECRET}}}", f"launch.packages=['{URL}']", "train.steps=1")
    assert [name for name, content in contents(folder).items() if SECRET.encode() in content] == []
    refusal = command("launch", folder / "config.yaml", *SLICE, "--dry-run", status=2).err
    assert "Give launch.packages again" in refusal
