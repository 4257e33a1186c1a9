"""`export RUN hf://owner/name`, with the real client and a stand-in for the Hub."""

import pytest
import torch
import transformers
from huggingface_hub import constants

from tests.hf.cards import run_example
from tests.hf.upload_hub import READ_TOKEN, WRITE_TOKEN
from tests.support import contents

NAME = "ada/otter"
TARGET = f"hf://{NAME}"
EARLIER_MODEL = {"README.md": b"By hand", "pytorch_model.bin": b"old", "onnx/model.onnx": b"old", "LICENSE": b"MIT"}


@pytest.fixture
def run(finished):
    return finished()


@pytest.fixture
def refused(run, command, monkeypatch):
    """The error of an export that must stop before it reads a weight."""
    monkeypatch.setattr("mlm_tpu.commands.export.Checkpoints.weights_on_host", None)
    return lambda *arguments: command("export", run, *arguments, status=2).err


def test_an_upload_is_one_private_commit_that_the_cards_example_downloads(run, hub, command):
    printed = command("export", run, TARGET)
    assert printed.out == f"Step 12 is in {TARGET}, which is private\n"
    repository = hub.models[NAME]
    assert repository.private
    assert len(repository.commits) == 2
    assert repository.files.keys() == {".gitattributes", *contents(run / "hf")}
    assert WRITE_TOKEN not in printed.err

    downloaded = run_example(repository.files["README.md"].decode())["model"]
    assert downloaded.name_or_path == NAME
    local = transformers.AutoModelForMaskedLM.from_pretrained(run / "hf")
    torch.testing.assert_close(downloaded.state_dict(), local.state_dict(), rtol=0, atol=0)


def test_the_flags_give_the_same_model_on_the_hub_as_in_a_folder(run, hub, command, tmp_path):
    flags = ["--step", 12, "--average", 2, "--dtype", "bfloat16", "--sentence-transformers", "--pooling", "cls"]
    command("export", run, tmp_path / "local", *flags)
    command("export", run, "hf://lab/otter", "--public", *flags)
    repository = hub.models["lab/otter"]
    assert not repository.private
    local = contents(tmp_path / "local")
    assert b'"pooling_mode_cls_token": true' in local["1_Pooling/config.json"]
    assert b'"bfloat16"' in local["config.json"]
    assert [name for name in local if local[name] != repository.files[name]] == ["README.md"]


def test_replace_leaves_no_stale_file_and_says_where_the_earlier_model_is(run, hub, command):
    repository = hub.add(NAME, EARLIER_MODEL)
    earlier = repository.head
    printed = command("export", run, TARGET, "--replace").err
    assert repository.files.keys() == {".gitattributes", "LICENSE", *contents(run / "hf")}
    assert list(repository.commits) == [earlier, repository.head]
    assert earlier in printed
    assert "onnx/model.onnx, pytorch_model.bin" in printed


@pytest.mark.parametrize(
    ("private", "files", "flags", "remedy"),
    [
        (False, {}, [], "Pass --public"),
        (False, EARLIER_MODEL, ["--replace"], "Pass --public"),
        (True, {}, ["--public"], "Leave out --public"),
        (True, EARLIER_MODEL, [], "pass --replace"),
    ],
)
def test_a_repository_with_a_model_or_another_visibility_is_left_as_it_is(private, files, flags, remedy, hub, refused):
    repository = hub.add(NAME, files, private)
    assert remedy in refused(TARGET, *flags)
    assert len(repository.commits) == 1
    assert repository.private == private


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("token", "name", "cause", "remedy"),
    [
        ("", NAME, "there is none", "hf auth login"),
        ("hf_" + "x" * 34, NAME, "does not accept the token", "hf auth login"),
        (READ_TOKEN, NAME, "read-only", "write access"),
        (WRITE_TOKEN, "bob/otter", "may not write to bob", "hf://ada/otter"),
    ],
    ids=["none", "revoked", "read-only", "another's namespace"],
)
def test_missing_access_is_explained_before_the_export(token, name, cause, remedy, exists, hub, refused, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    if exists:
        hub.add(name, private=False)
    error = refused(f"hf://{name}", "--public")
    assert cause in error
    assert remedy in error
    assert "hf_" not in error


@pytest.mark.parametrize("target", ["hf://", "hf://otter", "hf:/ada/otter", "hf://ada/otter/v2", "hf://ada/an otter"])
def test_a_bad_name_is_refused_without_a_request(target, hub, refused):
    assert "hf://owner/name" in refused(target)
    assert not hub.requests


def test_a_mistake_in_the_command_creates_no_repository(hub, refused, monkeypatch):
    assert "no checkpoint of step 5" in refused(TARGET, "--step", 5)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refused(TARGET)
    assert not hub.requests


@pytest.mark.parametrize("flags", [["--public"], ["--replace"], ["--pooling", "mean"]])
def test_a_flag_without_effect_is_refused(flags, refused, tmp_path):
    assert f"{flags[0]} has no effect" in refused(tmp_path / "hf", *flags)


@pytest.mark.parametrize(("kind", "fault"), [("create", "hang up"), ("validate", 503), ("store", 500), ("commit", 429)])
def test_an_outage_leaves_no_half_model_and_the_same_command_works_later(kind, fault, run, hub, command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    hub.faults[kind] = [fault] * 20
    error = command("export", run, TARGET, status=75).err
    assert "wait for the Hub" in error
    assert WRITE_TOKEN not in error
    assert all(len(repository.commits) == 1 for repository in hub.models.values())

    hub.faults.clear()
    command("export", run, TARGET)
    assert hub.models[NAME].files["model.safetensors"] == (run / "hf" / "model.safetensors").read_bytes()


def test_an_error_that_quotes_the_token_is_printed_without_it(run, hub, command):
    hub.faults["commit"] = [403]
    error = command("export", run, TARGET, status=2).err
    assert "Failed for Bearer ***" in error
    assert "quota" in error


def test_a_repository_that_became_public_during_the_export_gets_nothing(run, hub, command):
    repository = hub.add(NAME)
    hub.faults["describe"] = [None, lambda: setattr(repository, "private", False)]
    assert "is a public repository" in command("export", run, TARGET, status=2).err
    assert not hub.large_files


def test_a_commit_that_another_made_during_the_upload_is_not_written_over(run, hub, command):
    repository = hub.add(NAME)
    hub.faults["store"] = [lambda: repository.commit(EARLIER_MODEL)]
    assert "another commit" in command("export", run, TARGET, status=2).err
    assert repository.files == EARLIER_MODEL
