"""Checking settings against the schema, and putting pydantic's errors in the user's terms."""

import difflib
from itertools import pairwise

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mlm_tpu.config.keys import has_mark
from mlm_tpu.config.marks import Mark
from mlm_tpu.config.parsing import Settings
from mlm_tpu.config.schema import Config, nest
from mlm_tpu.config.sources import Source
from mlm_tpu.errors import UserError


def validate(settings: Settings) -> Config:
    values = {key: setting.value for key, setting in settings.items()}
    if values.get("data.train") is None:
        raise UserError("data.train is not set.\nName your text files, for example data.train=corpus.txt.")
    try:
        return Config.model_validate(nest(values))
    except ValidationError as error:
        raise UserError(_explain(error.errors(), settings)) from None


def _explain(problems: list[ErrorDetails], settings: Settings) -> str:
    """One message, about the first key that is wrong. A key with several forms has one problem for each."""
    for problem in problems:
        if problem["type"] == "value_error":  # from one of our own validators
            return str(problem["ctx"]["error"])

    key = _key_of(problems[0])
    problems = [problem for problem in problems if _key_of(problem) == key]
    value, place = settings[key]
    in_source = [problem for problem in problems if _source_key_of(problem)]
    if in_source:
        return f"{place}: {_explain_source(key, in_source)}"
    expected = '"file.py:function", or "module:function"' if has_mark(key, Mark.HOOK) else _expected(problems)
    return f"{place}: {key} cannot be {_describe(value)}.\nExpected: {expected}."


def _explain_source(key: str, problems: list[ErrorDetails]) -> str:
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            unknown = _source_key_of(problem)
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
    return "a mapping" if isinstance(value, dict) else repr(value)
