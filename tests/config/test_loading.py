import re

import pytest

from mlm_tpu import UserError, load_config, train
from mlm_tpu.config.keys import as_yaml
from mlm_tpu.config.presets import PRESETS
from mlm_tpu.config.schema import KEYS
from tests.support import ROOT


def test_a_later_layer_wins_key_by_key(load, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: bert-base\nmodel: {layers: 3, ffn: 5}\ndata: {train: a.txt}")
    config = load("extends: base.yaml\nmodel: {layers: 2}", "model.heads=4")
    assert (config.model.layers, config.model.ffn, config.model.heads, config.model.dropout) == (2, 5, 4, 0.1)
    assert config.output_dir == "runs/my"


def test_numbers_are_numbers_and_text_is_text(load):
    config = load(
        "optimizer: {lr: 1e-4}\ntrain: {steps: 1e5}\noutput_dir: 007\ndata: {train: no}", "batch.tokens=4_096"
    )
    assert (config.optimizer.lr, config.train.steps, config.batch.tokens) == (0.0001, 100_000, 4096)
    assert (config.output_dir, config.data.train) == ("007", "no")


@pytest.mark.parametrize("value", ["*.txt", "[ab]*.txt", "x[000..005].txt", "a=b: #c.txt"])
def test_an_override_keeps_a_path_as_typed(value):
    assert load_config("demo", [f"data.train={value}"]).data.train == value


def test_of_steps_and_epochs_the_one_set_last_wins():
    assert load_config("demo", ["train.epochs=2"]).train.steps is None
    config = load_config("demo", ["train.epochs=2", "train.steps=5"]).train
    assert (config.steps, config.epochs) == (5, None)


def test_given_buckets_set_the_longest_length():
    assert load_config("demo", ["batch.buckets=[32,256]"]).batch.max_length == 256


def test_inherited_keys_give_way_to_a_later_choice():
    overrides = ["data.train=a", "model.init_from=b", "optimizer.name=adafactor"]
    given = load_config("bert-base", overrides).flat(only_given=True)
    assert given.keys().isdisjoint({"model.layers", "tokenizer.vocab_size", "optimizer.eps"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  layer: 2", r"my.yaml, line 3: unknown key model.layer.\n.* model.layers"),
        ("lr: 1", "nearest known one is optimizer.lr"),
        ("model: bert", "model is a section"),
        ("seed: 1\nseed: 2", "line 3: seed is already set"),
        ("model: {layers: two}", "line 2: model.layers cannot be 'two'"),
        ("model: {layers: 0}", "greater than 0"),
        ("model: {arch: gpt}", "'bert', 'roberta'"),
        ("optimizer: {lr: nan}", "finite"),
        ("batch: {buckets: 128}", "'auto', or a list"),
        ("batch: {tokens: 32}", "counts tokens with padding, not rows"),
        ("batch: {buckets: [64], max_length: 128}", "ends at 64"),
        ("objective: {mask_replace_prob: 1}", "more than 1"),
        ("train: {steps: 1, epochs: 1}", "both set"),
        ("model: {decoder_layers: 2}", "decoder_layers would have no effect, because model.arch is bert"),
        ("model: {arch: t5}\nobjective: {whole_word: true}", "whole_word would have no effect"),
        ("tokenizer: {source: x, vocab_size: 9}", "vocab_size would have no effect"),
        ("optimizer: {power: 2}", "power would have no effect"),
        ("model:\n\tlayers: 2", "line 3: it has a tab"),
        ("model: {layers: 2", "line 2: this is not valid YAML"),
        ("data.test: [{path: a, colum: 1}]", "unknown key colum in a source of data.test.\n.* column"),
        ("data.test: {name: a}", "has no path"),
        ("data.test: [a, {path: b, unit: word}]", "unit in data.test cannot be 'word'"),
        ("data.test: {path: a, weight: 2}", "weight would have no effect"),
        ("data.temperature: 2", "single source"),
        ("data.transform: clean.py", "file.py:function"),
        ("extends: my.yaml", "neither a config file nor a preset"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(UserError, match=message):
        load("data: {train: a.txt}\n" + text)


def test_a_circle_of_files_is_refused(load, tmp_path):
    (tmp_path / "other.yaml").write_text("extends: my.yaml")
    with pytest.raises(UserError, match="extends itself"):
        load("extends: other.yaml")


def test_only_the_training_data_has_no_default(load):
    with pytest.raises(UserError, match=r"data\.train is not set"):
        train(load(""))
    assert load("", "data.train=a").batch.tokens == 65536


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_loads_and_survives_being_written(name, load):
    config = load_config(name, ["data.train=a.txt"])
    assert load(as_yaml(config)).flat() == config.flat()


def test_the_reference_lists_exactly_the_schemas_keys():
    documented = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs" / "config.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted([*KEYS, "extends"])
