"""The commands, flags, config keys and Python names of the installed release.

`python -m tests.released.interface > tests/released/NAME.json` records them.
"""

import inspect
import json

import typer

import mlm_tpu
from mlm_tpu.cli.app import app


def _named_commands(group, prefix=""):
    for name, command in getattr(group, "commands", {}).items():
        yield prefix + name, command
        yield from _named_commands(command, f"{prefix}{name} ")


def _commands():
    found = {}
    for name, command in _named_commands(typer.main.get_command(app)):
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        found[name] = [param.metavar for param in arguments]
        for param in command.params:
            if param not in arguments:
                found |= {f"{name} {flag}": {"default": param.default, "switch": param.is_flag} for flag in param.opts}
    return found


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [f"{param.kind.name} {param.replace(annotation=param.empty)}" for param in parameters]


def _python_names():
    public = {name: getattr(mlm_tpu, name) for name in mlm_tpu.__all__}
    model = inspect.signature(mlm_tpu.load_model).return_annotation
    public |= {f"Model.{name}": getattr(model, name) for name in ("fill", "embed", "score")}
    return {name: _signature(value) if inspect.isfunction(value) else [] for name, value in public.items()}


def _config_keys():
    """Each key's default, type and limits."""
    config = mlm_tpu.load_config("demo")
    found = {}
    for name, schema in type(config).model_json_schema()["properties"].items():
        section = getattr(config, name)
        if hasattr(section, "model_json_schema"):
            keys = section.model_json_schema()["properties"]
            found |= {f"{name}.{key}": value for key, value in keys.items()}
        else:
            found[name] = schema
    return {key: json.dumps({k: v for k, v in schema.items() if k != "title"}) for key, schema in found.items()}


def interface():
    return {"commands": _commands(), "python": _python_names(), "config": _config_keys()}


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
