from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from mlm_tpu import UserError, load_config
from mlm_tpu.config.presets import PRESETS
from tests.own_code import blocks


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_the_same_as_a_file_as_a_dict_and_loaded_again(name):
    from_file = load_config(name, ["output_dir=run"])
    assert load_config(yaml.safe_load(PRESETS[name].read_text()), {"output_dir": "run"}) == from_file
    assert load_config(from_file) == from_file


def test_overrides_are_the_same_as_strings_dotted_nested_and_on_a_loaded_config():
    strings = ["train.epochs=2", "optimizer.lr=3e-4", "batch.buckets=[32, 64]", "output_dir=a b", "data.join= | "]
    expected = load_config("demo", strings)
    dotted = {
        "train.epochs": np.int64(2),
        "optimizer.lr": np.float64(3e-4),
        "batch.buckets": np.array([32, 64]),
        "output_dir": Path("a b"),
        "data.join": np.str_(" | "),
    }
    nested = {"train": {"epochs": 2}, "optimizer": {"lr": 3e-4}, "batch": {"buckets": (32, 64)}}
    assert load_config("demo", dotted) == expected
    assert load_config(load_config("demo"), dotted) == expected
    assert load_config({"extends": "demo", **nested, "output_dir": "a b", "data": {"join": " | "}}) == expected
    assert expected.train.steps is None


def test_text_that_looks_like_yaml_stays_text():
    for text in ["null", "007", "[a]", "a: b", "é\U0001f9a6\u2028", "*x"]:
        assert load_config("demo", {"data.join": text}).data.join == text
    assert load_config("demo", {"data.train": None}).data.train is None


def test_a_dict_gets_the_folder_of_what_it_extends_and_is_not_changed():
    values = {"extends": "demo", "train": {"steps": 5}}
    assert load_config(values).output_dir == "runs/demo"
    assert values == {"extends": "demo", "train": {"steps": 5}}


def test_a_class_or_a_function_is_stored_by_its_name():
    config = load_config("demo", {"model.block": blocks.PreNorm, "objective.extra_loss": blocks.position})
    assert config.model.block.endswith(("blocks.py:PreNorm", "own_code.blocks:PreNorm"))
    assert config.objective.extra_loss == config.model.block.replace("PreNorm", "position")


def test_a_class_that_the_program_has_changed_is_refused(monkeypatch):
    monkeypatch.setattr(blocks.PostNorm, "experts", 4, raising=False)
    with pytest.raises(UserError, match=r"differs from what its file defines.*\n.*model\.block_args"):
        load_config("demo", {"model.block": blocks.WithAdapter})


def test_a_blocks_arguments_keep_their_types():
    arguments = {"block": "a.py:f", "n": 4, "eps": 1e-6, "on": True, "off": None, "sizes": [1, 2.0], "kind": "nan"}
    typed = "model.block_args={block: a.py:f, n: 4, eps: 1e-6, on: True, off: null, sizes: [1, 2.0], kind: nan}"
    for overrides in ({"model.block_args": arguments}, [typed]):
        config = load_config({"model.block": "my.py:Block"}, overrides)
        assert repr(config.model.block_args) == repr(load_config(config).model.block_args) == repr(arguments)


def nested_in_itself():
    values = {}
    values["train"] = values
    return values


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.stepz": 1}, "In the overrides: unknown key train.stepz.\nThe nearest known one is train.steps"),
        ({"train.steps": 1.5}, "train.steps cannot be '1.5'"),
        ({"train.steps": 1, "train": {"steps": 2}}, "already set"),
        ({"train.steps": 1, "train.epochs": 2}, "both set"),
        ({"optimizer.learning_rate": 1}, "The nearest known one is optimizer.lr"),
        ({"model.block_args": {"experts": 1}}, "no effect, because model.block"),
        ({"model.block_args.experts": 1}, "Write it as a mapping"),
        ({"extends": "demo"}, "unknown key extends"),
        ({"data.train": pd.DataFrame({"text": ["a"]})}, "cannot be a DataFrame.\nGive train.. records"),
        ({"data.train": ["a"] * 200_000}, "200,000 items"),
        ({"objective.extra_loss": lambda hidden, batch: 0}, "cannot be found again by its name"),
        (nested_in_itself(), "nested more than 16 deep"),
    ],
)
def test_a_mistake_in_a_dict_is_explained(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", overrides)
