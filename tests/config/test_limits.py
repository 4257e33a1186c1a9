"""A config past a limit is refused, and no config at all gives a traceback."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlm_tpu import UserError, load_config
from mlm_tpu.config import loading, validation, yaml_nodes
from mlm_tpu.config.keys import as_yaml, limit
from mlm_tpu.config.resolving import resolve
from mlm_tpu.config.schema import KEYS, SECTIONS
from mlm_tpu.config.sources import Source
from tests.support import ROOT, plan_for, tiny

LIMITED_KEYS = [key for key in KEYS if limit(key)]


def listed(item, count):
    return f"[{', '.join([item] * count)}]"


def doubling_aliases(levels):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} {listed(f'*a{n}', 9)}\n" for n in range(levels))


OVERSIZE = {
    "brackets": ("data: {train: " + "[" * 2000, "nested more than 16 deep"),
    "dashes": ("data.train:\n" + "- " * 2000 + "a", "nested more than 16 deep"),
    "deep aliases": ("data.train:\n- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(40)), "16 deep"),
    "wide aliases": (
        f"a: &a {listed('x', 600)}\nb: &b {listed('*a', 600)}\ndata.train: {listed('*b', 600)}",
        "100,000",
    ),
    "aliases as a key": (doubling_aliases(10) + "? *a10\n: 1", "100,000 values"),
    "aliases of a long text": (f"data.train: [&a {'x' * 50_000}, {listed('*a', 90)}]", "4,000,000 characters"),
    "an alias of itself": ("data.train: &a [*a]", "no finished anchor"),
    "a list as a key": ("? [a]\n: 1", "a key is a list"),
    "a long value": ("data.train: " + "a:/" * 30_000, "65,536 characters"),
    "a long file": ("#" * 4_000_001, "larger than a config may be"),
    "sources": (f"data.train: [&a {{path: a}}, {listed('*a', 10_000)[1:]}", "10,001 sources"),
    "digits": (f"data.train: a\nbatch.buckets: [{'9' * 5000}]", "batch.buckets cannot be"),
}


@pytest.mark.parametrize("name", OVERSIZE)
def test_an_oversize_file_is_refused_in_a_short_message(load, name):
    text, message = OVERSIZE[name]
    with pytest.raises(UserError, match=message) as refusal:
        load(text)
    assert len(str(refusal.value)) < 1000


def test_an_override_has_the_same_limits():
    with pytest.raises(UserError, match=r"override data\.train: it is nested"):
        load_config("demo", ["data.train=" + "[" * 2000])


def test_a_long_chain_of_files_is_refused(load, tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    with pytest.raises(UserError, match="more than 32 files"):
        load("extends: 0.yaml")


def test_thousands_of_files_and_shared_options_are_within_the_limits(load):
    paths = [f"gs://bucket/oas/unpaired/human/unit-{number:05}.csv.gz" for number in range(16_000)]
    config = load(f"data:\n  train: {{path: {paths}, column: &c [a, b]}}\n  test: {{path: t, column: *c}}")
    assert config.data.train.paths == tuple(paths)
    assert config.data.test.column == ("a", "b")


@pytest.mark.parametrize("key", LIMITED_KEYS)
def test_a_value_past_its_limit_is_refused_by_name(load, key):
    value = listed("512", limit(key) + 1) if key == "batch.buckets" else limit(key) + 1
    others = ["data.train=a", "batch.tokens=1e6"]
    if key.startswith("cluster."):
        others += ["cluster.coordinator=a:1", "cluster.process_id=0"]
    with pytest.raises(UserError, match=f"{key} .*, and the limit is {limit(key):,}"):
        load("", *others, f"{key}={value}")


def test_epochs_that_come_to_too_many_steps_are_refused(corpus, tmp_path):
    with pytest.raises(UserError, match=r"train\.epochs comes to [\d,]+ steps"):
        plan_for(tiny(corpus, tmp_path, "train.epochs=1e6", "batch.buckets=[4]", "batch.tokens=4"))


def test_the_manual_states_every_limit():
    manual = (ROOT / "docs" / "config.md").read_text().partition("## Limits")[2]
    for key in LIMITED_KEYS:
        assert re.search(rf"^\| {limit(key):,} \|.*`{key}`", manual, re.MULTILINE), key
    others = yaml_nodes.MAX_CHARACTERS, yaml_nodes.MAX_VALUE_CHARACTERS, yaml_nodes.MAX_VALUES, yaml_nodes.MAX_DEPTH
    for most in (*others, validation.MAX_SOURCES, loading.MAX_EXTENDED_FILES):
        assert f"| {most:,} |" in manual


NAMES = st.sampled_from([*KEYS, *SECTIONS, *Source.model_fields, "extends", "env"])
WORDS = "null auto true t5 0 1 -1 007 1e5 1e999 nan 1,000 .5 ² ٣ a.py:f ~a/b:f ~ *a &a !!binary ? << '' utf-7 idna hex"
SCALARS = st.sampled_from([*WORDS.split(), '"\\0"', '"\\ud800"', '"\\U99999999"', "9" * 5000]) | st.text(max_size=5)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.lists(st.tuples(NAMES | inner, inner).map(": ".join), max_size=3).map(
            lambda items: f"{{{', '.join(items)}}}"
        )
    ),
    max_leaves=5,
)
SETTINGS = st.lists(st.tuples(NAMES, VALUES), min_size=1, max_size=2)


@settings(max_examples=400)
@given(pairs=SETTINGS, noise=st.binary(max_size=3), where=st.integers(0, 200))
def test_any_file_or_override_loads_or_is_refused(tmp_path_factory, pairs, noise, where):
    file = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    text = "".join(f"{name}: {value}\n" for name, value in [*pairs, ("extends", "demo")]).encode()
    for content in (text, text[:where] + noise + text[where:]):
        file.write_bytes(content)
        with contextlib.suppress(UserError):
            load_config(file)

    try:
        config = load_config("demo", [f"{name}={value}" for name, value in pairs])
        resolve(config, loaded_model=None)
    except UserError:
        return
    if config.model.init_from:  # The model decides some of the keys that would be stored.
        return
    file.write_text(as_yaml(config), encoding="utf-8")  # What loads can be stored, and loads again as it was.
    assert as_yaml(load_config(file)) == as_yaml(config)
