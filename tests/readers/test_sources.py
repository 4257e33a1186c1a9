import json
import os

import datasets
import pytest

from mlm_tpu import UserError, load_config
from mlm_tpu.commands import inspect
from mlm_tpu.config.sources import Source
from mlm_tpu.readers.outputs import Outputs
from mlm_tpu.readers.sources import list_source
from tests.support import read, write_lines


def found(path):
    return list_source(Source(path=path), "key", Outputs()).files


def test_folders_globs_ranges_and_lists_name_files_in_order(tmp_path):
    files = [write_lines(tmp_path / "odd [1]" / name, ["a"]) for name in ("sub/y.txt", "x08.txt", "x09.txt", "x10.txt")]
    for name in (".hidden", "README.md", "_SUCCESS"):
        write_lines(tmp_path / "odd [1]" / name, ["a"])
    assert found(str(tmp_path / "odd [1]")) == files
    assert found(f"{tmp_path}/*/x*.txt") == files[1:]
    assert found(f"{tmp_path}/*/x[09..10].txt") == files[2:]
    assert found([str(files[3]), str(files[0])]) == [files[3], files[0]]
    with pytest.raises(UserError, match=r"key: no file is found at .*x11.txt"):
        found(f"{tmp_path}/*/x[09..11].txt")


def test_a_source_has_options_of_its_own(tmp_path):
    first, second = write_lines(tmp_path / "a.csv", ["x,y", "1,2"]), write_lines(tmp_path / "b.csv", ["x;y", "3;4"])
    sources = json.dumps([str(first), {"path": str(second), "column": "y"}])
    assert list(inspect.records(load_config("demo", [f"data.train={sources}", "data.column=x"]))) == ["1", "4"]


def test_a_saved_data_set_is_read_by_split(tmp_path):
    splits = {"train": ["NA", "b", "c"], "dev": ["d"]}
    tables = {name: datasets.Dataset.from_dict({"id": range(len(s)), "text": s}) for name, s in splits.items()}
    datasets.DatasetDict(tables).save_to_disk(tmp_path, num_shards={"train": 2, "dev": 1})
    assert read(tmp_path) == splits["train"]
    assert read(tmp_path / "dev") == read(f"{{path: {tmp_path}, split: dev}}") == splits["dev"]
    with pytest.raises(UserError, match=r"no split 'test'.*\n.*'train', 'dev'"):
        read(f"{{path: {tmp_path}, split: test}}")


def test_a_data_set_laid_out_as_on_the_hub_is_read_by_subset_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    card = ["---", "configs:"]
    for language in ("en", "fr"):
        card += [f"- config_name: {language}", f"  data_dir: {language}"]
        for split in ("train", "test"):
            write_lines(tmp_path / language / f"{split}.csv", ["id,text", f"1,{language} {split}", "2,NA"])
    write_lines(tmp_path / "README.md", [*card, "---"])
    assert read(f"{{path: 'hf://{tmp_path}', name: fr, split: test}}") == ["fr test", "NA"]
    with pytest.raises(UserError, match="name: subset"):
        read(f"hf://{tmp_path}")


@pytest.mark.parametrize("reference", ["hooks.py:shout", "hooks:shout"])
def test_a_transform_beside_the_config_changes_and_drops_records(tmp_path, reference):
    write_lines(tmp_path / "hooks.py", ["def shout(text): return None if text == 'b' else text.upper()"])
    corpus = write_lines(tmp_path / "a.txt", "abc")
    write_lines(tmp_path / "my.yaml", [f"data: {{train: {corpus}, transform: '{reference}'}}"])
    assert os.getcwd() != str(tmp_path)
    assert list(inspect.records(load_config(tmp_path / "my.yaml"))) == ["A", "C"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(text): return 1 / (text != 'b') and text", r"h.py:f\) raised ZeroDivisionError.*a.txt, line 2"),
        ("def f(text): return [text]", r"h.py:f\) returned list"),
        ("def g(text): pass", "does not load .AttributeError"),
        ("def f(text): pass", "(?s)is empty.*data.transform"),
    ],
)
def test_a_transform_that_fails_is_named(tmp_path, code, message):
    hook = write_lines(tmp_path / "h.py", [code])
    with pytest.raises(UserError, match=message):
        read(write_lines(tmp_path / "a.txt", "abc"), transform=f"{hook}:f")
