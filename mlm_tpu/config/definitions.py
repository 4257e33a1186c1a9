"""What a function or a class in memory would do, as a value that can be compared or hashed.

Its file cannot tell: a notebook has none, and a program may have set an attribute or a global since the import.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

_PLAIN_TYPES = (str, bytes, int, float, type(None))


def describe_definition(definition: Any, module: str) -> Any:
    """Its bytecode, and in turn the attributes and globals that it names. Anything else counts by its name."""
    return _describe(definition, module, parents=())


def _describe(value: Any, module: str, parents: tuple[int, ...]) -> Any:
    if id(value) in parents:  # A method refers to its class, and a function may call itself.
        return "itself"
    describe = partial(_describe, module=module, parents=(*parents, id(value)))
    if isinstance(value, _PLAIN_TYPES):
        return repr(value)
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(describe(item)) for item in value)
    if isinstance(value, dict):
        return [describe(item) for item in value.items()]
    if isinstance(value, CodeType):
        return describe([value.co_code, value.co_names, value.co_consts])
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])

    if getattr(value, "__module__", None) == module:
        if inspect.isclass(value):
            return describe([value.__bases__, _attributes(value)])
        function = inspect.unwrap(value)  # from under jax.jit or staticmethod
        if isinstance(function, FunctionType):
            return describe([function.__code__, function.__defaults__, function.__kwdefaults__, _variables(function)])
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__


def _attributes(cls: type) -> dict[str, Any]:
    """Without those that Python and Flax add, which differ between their versions."""
    return {
        name: value
        for name, value in vars(cls).items()
        if not name.startswith(("__", "_pytree", "_abc")) or name in ("__init__", "__call__")
    }


def _variables(function: FunctionType) -> dict[str, Any]:
    """Those that it reads from outside."""
    names = sorted(set(_global_names(function.__code__)) & function.__globals__.keys())
    return {name: function.__globals__[name] for name in names} | dict(inspect.getclosurevars(function).nonlocals)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (operation.argval for operation in dis.get_instructions(code) if operation.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
