"""Checking settings against the schema, and putting pydantic's errors in the user's terms."""

import difflib
from itertools import pairwise

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mlm_tpu.config.evaluations import Evaluation
from mlm_tpu.config.keys import has_mark, limit
from mlm_tpu.config.marks import Mark
from mlm_tpu.config.parsing import VARIABLES_REMEDY, Setting, Settings
from mlm_tpu.config.schema import Config, nest
from mlm_tpu.config.sources import SPLITS, Source
from mlm_tpu.config.yaml_nodes import quote_key
from mlm_tpu.errors import UserError
from mlm_tpu.redaction import redact

MAX_SOURCES = 10_000
_MAX_QUOTED_CHARACTERS = 200
_HOOK_FORMS = '"file.py:function", or "module:function"'
_EVALUATION_FORM = "{name: NAME, kind: KIND, path: FILE, ...}"


def validate(settings: Settings) -> Config:
    values = {key: setting.value for key, setting in settings.items()}
    try:
        config = Config.model_validate(nest(values))
    except ValidationError as error:
        raise UserError(_explain(error.errors(), settings)) from None
    _require_within_limits(config, settings)
    return config


def require_training_data(config: Config) -> None:
    """A config loads without it, since `train` may get its data in memory, and `evaluations` need none."""
    if config.data.train is None:
        raise UserError("data.train is not set.\nName your text files, for example data.train=corpus.txt.")


def _require_within_limits(config: Config, settings: Settings) -> None:
    for key, value in config.flat(only_given=True).items():
        most = limit(key)
        if most is None or value in (None, "auto"):
            continue
        if isinstance(value, list) and len(value) > most:
            raise UserError(
                f"{settings[key].place}: {key} has {len(value):,} items, and the limit is {most:,}.\nGive fewer."
            )
        if not isinstance(value, list) and value > most:
            raise UserError(f"{settings[key].place}: {key} is {value:,}, and the limit is {most:,}.\nLower it.")
    for split in SPLITS:
        sources = len(config.data.sources(split))
        if sources > MAX_SOURCES:
            raise UserError(
                f"data.{split} has {sources:,} sources, and the limit is {MAX_SOURCES:,}.\nGive a source several paths."
            )


def _explain(problems: list[ErrorDetails], settings: Settings) -> str:
    """One message, about the first key that is wrong. A key with several forms has one problem for each."""
    if problems[0]["loc"][:1] == ("evaluations",):
        return _explain_evaluations(problems, settings["evaluations"])
    for problem in problems:
        if problem["type"] == "value_error":  # from one of our own validators
            return str(problem["ctx"]["error"])

    key = _key_of(problems[0])
    problems = [problem for problem in problems if _key_of(problem) == key]
    value, place = settings[key]
    if has_mark(key, Mark.SECRET):
        return f"{place}: {key} takes names of letters, digits and _, each with a value.\n{VARIABLES_REMEDY}"
    in_source = [problem for problem in problems if _source_key_of(problem)]
    if in_source:
        return f"{place}: {_explain_source(key, in_source)}"
    expected = _HOOK_FORMS if has_mark(key, Mark.HOOK) else _expected(problems)
    return f"{place}: {key} cannot be {_describe(value)}.\nExpected: {expected}."


def _explain_evaluations(problems: list[ErrorDetails], setting: Setting) -> str:
    """About the first entry that is wrong, or else about the list."""
    entries, place = setting
    first = problems[0]
    if len(first["loc"]) == 1:
        if first["type"] == "value_error":
            return f"{place}: {first['ctx']['error']}"
        return f"{place}: evaluations is not a list.\nWrite it as [{_EVALUATION_FORM}]."

    index = int(first["loc"][1])
    entry = entries[index]
    if not isinstance(entry, dict):
        return f"{place}: entry {index + 1} of evaluations is not a mapping.\nWrite it as {_EVALUATION_FORM}."
    name = f" ({quote_key(entry['name'])})" if isinstance(entry.get("name"), str) else ""
    own_problems = [problem for problem in problems if problem["loc"][:2] == first["loc"][:2]]
    return f"{place}: in entry {index + 1} of evaluations{name}, {_explain_entry(own_problems)}"


def _explain_entry(problems: list[ErrorDetails]) -> str:
    for problem in problems:
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"]).removeprefix("data.")
        if problem["type"] == "extra_forbidden" and not _source_key_of(problem):
            unknown = quote_key(str(problem["loc"][2]))
            [nearest] = difflib.get_close_matches(unknown, Evaluation.model_fields, n=1, cutoff=0)
            return f"unknown key {unknown}.\nThe nearest known one is {nearest}."

    key = str(problems[0]["loc"][2])
    problems = [problem for problem in problems if problem["loc"][2] == key]
    in_source = [problem for problem in problems if _source_key_of(problem)]
    if in_source:
        return _explain_source(key, in_source)
    if problems[0]["type"] == "missing":
        return f"{key} is not set.\nWrite the entry as {_EVALUATION_FORM}."
    expected = _HOOK_FORMS if has_mark(f"data.{key}", Mark.HOOK) else _expected(problems)
    return f"{key} cannot be {_describe(problems[0]['input'])}.\nExpected: {expected}."


def _explain_source(key: str, problems: list[ErrorDetails]) -> str:
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            unknown = quote_key(_source_key_of(problem))
            [nearest] = difflib.get_close_matches(unknown, Source.model_fields, n=1, cutoff=0)
            return f"unknown key {unknown} in a source of {key}.\nThe nearest known one is {nearest}."

    first = problems[0]
    if first["type"] == "missing":
        return f"a source of {key} has no path.\nWrite it as {{path: corpus.txt, ...}}."
    name = _source_key_of(first)
    expected = _expected([problem for problem in problems if _source_key_of(problem) == name])
    return f"{name} in {key} cannot be {_describe(first['input'])}.\nExpected: {expected}."


def _key_of(problem: ErrorDetails) -> str:
    return ".".join(map(str, problem["loc"][:2]))


def _source_key_of(problem: ErrorDetails) -> str:
    """The key inside a source that the problem is about, or "". A location also names the members of unions."""
    for parent, name in pairwise(map(str, problem["loc"])):
        is_in_source = parent.endswith("Source") or "Source]" in parent
        if is_in_source and name.isidentifier() and name not in ("str", "Source"):
            return name
    return ""


def _expected(problems: list[ErrorDetails]) -> str:
    forms = []
    for problem in problems:
        form = problem["msg"].removeprefix("Input should be ").partition(", unable")[0]
        forms.append(form.replace("valid tuple", "list"))
    return ", or ".join(dict.fromkeys(forms))


def _describe(value: object) -> str:
    if value is None:
        return "empty"
    if isinstance(value, dict):
        return "a mapping"
    text = redact(repr(value))
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else f"{text[:_MAX_QUOTED_CHARACTERS]}..."
