"""A program that was written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.released.interface import interface
from tests.support import tiny_arguments

RELEASES = sorted(Path(__file__).parent.glob("*.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)


def released_and_current(release, part):
    return json.loads(release.read_text())[part], interface()[part]


@each_release
def test_every_released_command_and_flag_is_unchanged(release):
    released, current = released_and_current(release, "commands")
    assert {name: current.get(name) for name in released} == released


@each_release
def test_every_released_python_name_takes_its_released_arguments(release):
    released, current = released_and_current(release, "python")
    for name, arguments in released.items():
        positional = [argument for argument in arguments if not argument.startswith("KEYWORD_ONLY")]
        assert current[name][: len(positional)] == positional
        assert set(current[name]) >= set(arguments)
        assert all("=" in argument for argument in set(current[name]) - set(arguments)), "a new one needs a default"


@each_release
def test_every_released_config_key_keeps_its_default_and_takes_its_released_values(release):
    released, current = released_and_current(release, "config")
    for key, text in released.items():
        before, now = json.loads(text), json.loads(current[key])
        assert now.get("default") == before.get("default"), key
        assert accepted_values(now) >= accepted_values(before), key


def accepted_values(schema):
    """One entry for each type, or each choice, that the key takes."""
    entries = set()
    for option in schema.get("anyOf", [schema]):
        if "enum" in option or "const" in option:
            entries.update(option.get("enum") or [option["const"]])
        else:
            entries.add(json.dumps({name: value for name, value in option.items() if name != "default"}))
    return entries


def test_plan_and_evaluate_print_their_released_json_fields(command, corpus, finished):
    arguments = tiny_arguments(corpus, finished())
    plan = json.loads(command("plan", *arguments, "--json").out)
    run = {"devices", "device_waste", "parameters", "steps", "steps_per_epoch", "epochs", "source_epochs", "flops"}
    assert plan.keys() >= run | {"buckets", "shapes", "programs", "fill", "fits", "hbm_bytes", "hbm_limit_bytes"}
    assert plan["shapes"][0].keys() >= {"length", "targets", "rows", "batches", "empty_rows"}
    scores = json.loads(command("evaluate", *arguments, "--json").out)
    assert scores.keys() >= {"split", "step", "loss", "accuracy", "perplexity", "targets"}
