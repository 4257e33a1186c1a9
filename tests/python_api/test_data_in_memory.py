import json
from itertools import islice

import datasets
import numpy as np
import pandas as pd
import pytest

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.commands.inspect import records
from mlm_tpu.commands.stages.python_arguments import config_from_arguments
from tests.support import TINY, losses, sentences, tiny, write_lines

TEXTS = sentences(400)
ODD_TEXTS = ["  spaced ", "", "NA", "007", 'a "b", c\\n', "東京 \U0001f9a6", "null"]


def read(data, **overrides):
    return list(records(config_from_arguments(TINY, overrides, {"train": data})))


def test_a_list_gives_the_losses_of_a_file_and_only_the_same_list_resumes_it(finished, tmp_path):
    overrides = {"output_dir": tmp_path}
    mlm_tpu.train(TINY, overrides, data={"train": TEXTS})
    for split in ("train", "validation"):
        assert losses(tmp_path, split) == losses(finished(), split)
    assert mlm_tpu.train(TINY, overrides, data={"train": pd.Series(TEXTS)})["steps"] == 12
    with pytest.raises(UserError, match=r"data\.train holds other records"):
        mlm_tpu.train(TINY, overrides, data={"train": TEXTS[1:]})


@pytest.mark.parametrize(
    "wrap",
    [
        np.array,
        lambda texts: [{"id": number, "text": text} for number, text in enumerate(texts)],
        lambda texts: pd.DataFrame({"text": texts, "seen": pd.Timestamp(0), "score": np.nan}, index=range(400, 0, -1)),
        lambda texts: datasets.Dataset.from_dict({"text": texts[::-1]}).select(range(399, -1, -1)).with_format("numpy"),
    ],
    ids=["array", "dicts", "DataFrame", "Dataset"],
)
def test_every_container_gives_the_batches_of_a_file(corpus, tmp_path, wrap):
    config = tiny(corpus, tmp_path)
    from_memory = mlm_tpu.batches(config, data={"train": wrap(TEXTS)})
    np.testing.assert_equal(list(islice(from_memory, 5)), list(islice(mlm_tpu.batches(config), 5)))


def test_odd_and_missing_texts_read_as_in_a_file_whatever_column_the_config_names(tmp_path):
    file = write_lines(tmp_path / "odd.txt", ODD_TEXTS)
    expected = list(records(tiny(file, tmp_path)))
    assert read([*ODD_TEXTS, None, float("nan"), pd.NA], **{"data.column": "sequence"}) == expected
    assert read(["two\nlines"]) == ["two\nlines"]


def test_a_validation_list_replaces_the_holdout(corpus, tmp_path):
    batches = list(mlm_tpu.batches(tiny(corpus, tmp_path), "validation", "hf", data={"validation": TEXTS[:3]}))
    assert sum(batch["attention_mask"].any(axis=1).sum() for batch in batches) == 3


def test_labelled_rows_keep_their_class_names(tmp_path):
    rows = [{"text": "an otter", "label": "animal"}, {"text": "a kettle", "label": "thing"}]
    dataset = datasets.Dataset.from_list(rows).class_encode_column("label")
    overrides = {"objective.name": "classification", "data.label": "label"}
    file = write_lines(tmp_path / "rows.jsonl", map(json.dumps, rows))
    expected = list(records(mlm_tpu.load_config(TINY, overrides | {"data.train": file})))
    assert "animal" in str(expected)
    assert read(dataset, **overrides) == read(pd.DataFrame(rows).astype("category"), **overrides) == expected


def test_the_cache_lists_and_removes_the_records(command, tmp_path):
    read(TEXTS, **{"data.cache_dir": tmp_path})
    assert "records" in command("cache", "list", "--cache-dir", tmp_path).out
    command("cache", "remove", "records", "--cache-dir", tmp_path)
    assert not list(tmp_path.rglob("*.jsonl"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXTS, "Give it by split"),
        ({"dev": TEXTS}, "'dev', which is no split"),
        ({"train": []}, "is empty"),
        ({"train": "corpus.txt"}, "Name a file in the config"),
        ({"train": set(TEXTS)}, "cannot be a set"),
        ({"train": iter(TEXTS)}, "cannot be a list_iterator"),
        ({"train": ["a", ("b", 1)]}, r"Row 2 of data\['train'\] is a tuple"),
        ({"train": pd.DataFrame([["a", "b"]], columns=["text", "text"])}, "two columns of the same name"),
        ({"train": datasets.Dataset.from_dict({"text": ["a"]}).with_transform(dict)}, "has a transform"),
    ],
)
def test_data_that_cannot_be_read_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        config_from_arguments(TINY, (), data)


def test_a_bad_row_is_named_by_its_place_in_the_data(finished, tmp_path):
    rows = [{"text": "an otter", "label": "animal"}, {"text": "a kettle", "label": None}]
    overrides = {"model.init_from": finished() / "hf", "data.label": "label", "output_dir": tmp_path}
    with pytest.raises(UserError, match=r"^data\['train'\], row 2: the label is empty"):
        mlm_tpu.train("finetune", overrides, data={"train": rows})


def test_a_loaded_model_takes_no_table_for_its_texts(finished):
    model = mlm_tpu.load_model(finished())
    for method in (model.embed, model.score):
        with pytest.raises(UserError, match="Pass one column"):
            method(pd.DataFrame({"text": TEXTS}))
