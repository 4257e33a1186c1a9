import jsonschema
import pytest
import yaml

from mlm_tpu import UserError, load_config
from mlm_tpu.config.json_schema import config_schema
from mlm_tpu.config.keys import as_yaml
from mlm_tpu.config.presets import PRESETS, preset_text

VALIDATOR = jsonschema.Draft202012Validator(config_schema())


def test_it_is_a_schema_with_the_manuals_descriptions():
    VALIDATOR.check_schema(VALIDATOR.schema)
    keys = VALIDATOR.schema["properties"]
    assert keys["train"]["properties"]["epochs"]["description"] == "May be a fraction. Default: 3."
    assert keys["phases"]["description"].startswith("A list of partial configs, each")


@pytest.mark.parametrize("name", PRESETS)
def test_it_takes_every_preset_and_the_config_that_a_run_stores(name):
    VALIDATOR.validate(yaml.safe_load(preset_text(name)))
    VALIDATOR.validate(yaml.safe_load(as_yaml(load_config(name))))


@pytest.mark.parametrize(
    "text",
    [
        "train.steps: 10,000",
        "train: {report_to: wandb}",
        "model:",
        "data: {train: [a.txt, {path: b.csv, column: 2}]}",
        "output_dir: 2024",
        "data: {delimiter: tab, header: false, format: auto}",
        "evaluations: [{name: sts, kind: similarity, path: a.csv, column: 0, pair: 1, label: 2}]",
        "phases: [{name: a}, {name: b, optimizer: {lr: 1e-4}}]",
    ],
)
def test_it_takes_what_loads(load, text):
    load(text)
    VALIDATOR.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "trian: {}",
        "train: {stepz: 1}",
        "train: {steps: 0}",
        "train: {steps: many}",
        "model: {arch: gpt}",
        "model: {layers: 2000}",
        "data: {train: {column: a}}",
        "phases: [{train: {steps: 1}}]",
        "phases: [{name: a, model: {layers: 1}}]",
    ],
)
def test_it_flags_what_loading_refuses(load, text):
    with pytest.raises(UserError):
        load(text)
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
