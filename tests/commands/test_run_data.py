"""Which data a run gets, when it begins and when it resumes."""

import hashlib
import json

import pytest

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.cache import digest
from mlm_tpu.commands.prepare import prepare
from mlm_tpu.commands.stages.inputs import inputs_for_writing
from mlm_tpu.commands.stages.run_plan import plan_run, write_manifest_and_tokenizer
from mlm_tpu.readers.outputs import Outputs
from mlm_tpu.runs.folder import RunFolder
from tests.support import ONE_BUCKET, plan_for, sentences, tiny, tiny_arguments, write_lines


def begin(config, **fingerprints):
    """Make output_dir a run that has a result, and these fingerprints."""
    prepare(config)
    folder = inputs_for_writing(config).folder
    write_lines(folder.metrics, ["{}"])
    stored = json.loads(folder.manifest.read_text())
    stored["data"] |= fingerprints
    folder.manifest.write_text(json.dumps(stored))


def resume(config):
    plan = plan_run(inputs_for_writing(config))
    assert plan.inputs.resumed
    write_manifest_and_tokenizer(plan)
    return plan.phases[0].dataset.train.store


def first_released_fingerprint(files, format_name, transform=None):
    return digest([[[hashlib.sha256(file.read_bytes()).hexdigest(), format_name] for file in files], {}, transform])


@pytest.mark.parametrize("run", ["run", "."])
def test_a_run_inside_its_data_folder_resumes_and_restarts(tmp_path, run):
    write_lines(tmp_path / "a.txt", sentences(100))
    config = tiny(tmp_path, tmp_path / run, ONE_BUCKET, "train.steps=1", f"data.cache_dir={tmp_path}/kept")
    mlm_tpu.train(config)
    assert resume(config).counts["read"] == 100
    mlm_tpu.train(config, restart=True)
    assert resume(config).counts["read"] == 100


def test_nothing_that_a_run_may_write_is_taken_for_data(tmp_path):
    outputs = Outputs(tmp_path)
    for entry in RunFolder(str(tmp_path))._entries:
        file = entry if entry.suffix else entry / "file"
        assert outputs.holding(str(file), str(tmp_path)) == str(entry)


def test_prepare_and_inspect_say_what_is_left_out(tmp_path, command):
    for name in ("train", "test"):
        write_lines(tmp_path / "in" / f"{name}.txt", sentences(50, len(name)))
    for arguments in (["prepare"], ["inspect"], ["inspect", "--records"]):
        printed = command(*arguments, *tiny_arguments(tmp_path / "in", tmp_path / "run"))
        assert (printed.out + printed.err).count("test.txt (test)") == 1


def test_a_run_that_began_on_test_files_keeps_them(tmp_path, capsys):
    files = [write_lines(tmp_path / "in" / name, sentences(50, len(name))) for name in ("test.txt", "train.txt")]
    config = tiny(tmp_path / "in", tmp_path / "in" / "run")
    begin(config, train=first_released_fingerprint(files, "text"))
    assert resume(config).counts["read"] == 100
    assert "that a new run would leave out: test.txt" in capsys.readouterr().err
    assert plan_for(config).dataset.train.store.counts["read"] == 50


def test_a_run_that_began_on_a_wrong_column_keeps_it_but_its_store_serves_no_new_run(tmp_path, capsys):
    rows = [f"{number}.pdf,{text}" for number, text in enumerate(sentences(50))]
    file = write_lines(tmp_path / "a.csv", ["document,passage", *rows])
    begin(tiny(file, tmp_path / "run", "data.column=document"), train=first_released_fingerprint([file], "csv"))
    assert resume(tiny(file, tmp_path / "run")).counts["read"] == 50
    assert "a new run would be refused" in capsys.readouterr().err
    with pytest.raises(UserError, match="holds file names"):
        prepare(tiny(file, tmp_path / "new"))


@pytest.mark.parametrize("is_first_release", [False, True])
@pytest.mark.parametrize("key", ["data.transform", "objective.collate"])
def test_a_run_resumes_until_a_module_that_its_hook_imports_is_edited(tmp_path, key, is_first_release):
    file = write_lines(tmp_path / "a.txt", sentences(50))
    write_lines(tmp_path / "beside.py", ["N = 1"])
    hook = write_lines(tmp_path / "h.py", ["import beside", "def f(first, *others): return first"])
    config = tiny(file, tmp_path / "run", f"{key}={hook}:f")
    own = hashlib.sha256(repr(["f", hook.read_text()]).encode()).hexdigest()
    stored = {"collate": own} if "collate" in key else {"train": first_released_fingerprint([file], "text", own)}
    begin(config, **(stored if is_first_release else {}))
    assert resume(config).counts["read"] == resume(config).counts["read"] == 50

    write_lines(tmp_path / "beside.py", ["N = 2"])
    with pytest.raises(UserError, match="holds another run") as refusal:
        prepare(config)
    assert "--restart" not in str(refusal.value)


def test_a_source_that_loses_all_its_records_is_named(tmp_path, capsys):
    lines = sentences(50)
    first = write_lines(tmp_path / "a.txt", lines)
    second = write_lines(tmp_path / "b.txt", lines[:3])
    prepare(tiny(f"[{{path: {first}}}, {{path: {second}}}]", tmp_path / "run", "data.deduplicate=true"))
    assert "b.txt of data.train has no record left" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"b\.txt of data\.train has no record left"):
        prepare(tiny(f"[{first}, {second}]", tmp_path / "run", "data.deduplicate=true", "data.temperature=2"))


def test_a_run_whose_join_lost_its_spaces_resumes_and_another_join_is_named(tmp_path, capsys):
    file = write_lines(tmp_path / "a.csv", ["title,abstract", *(f"A title,{text}" for text in sentences(50))])

    def config(join):
        return tiny(file, tmp_path / "run", "data.column=[title,abstract]", f"data.join={join}")

    begin(config("."))
    assert resume(config(". ")).folders == resume(config(".")).folders
    assert 'keeps data.join="."' in capsys.readouterr().err
    with pytest.raises(UserError, match=r'data\.join was "\.", and is now "-"'):
        resume(config("-"))


def test_a_whole_word_run_of_the_first_release_is_told_if_its_masks_change(tmp_path, capsys):
    for name, separator in (("spaced", " "), ("unspaced", "")):
        lines = [separator.join(text.split()) for text in sentences(100)]
        config = tiny(
            write_lines(tmp_path / f"{name}.txt", lines),
            tmp_path / name,
            "objective.whole_word=true",
            "tokenizer.kind=bpe",
        )
        begin(config)
        (tmp_path / name / "tokenizer" / "origin.json").unlink()
        prepare(config)
        assert ("its masks and its loss differ" in capsys.readouterr().err) == (name == "unspaced")
