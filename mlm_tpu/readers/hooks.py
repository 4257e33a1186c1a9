"""Hooks: functions of the user's that a config names as "module:function" or "file.py:function"."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mlm_tpu.errors import UserError, first_line


class Hook:
    """A loaded hook. `key` is the config key that names it, and `fingerprint` changes with its source code."""

    def __init__(self, key: str, reference: str) -> None:
        self.key = key
        self.reference = reference
        module_reference, _, function_name = reference.rpartition(":")
        try:
            module = _load_module(module_reference)
            self._function = getattr(module, function_name)
        except Exception as error:  # The user's code may raise anything.
            raise UserError(
                f"{key}: {reference} does not load ({type(error).__name__}: {first_line(error)}).\n"
                'Give "file.py:function", for a file beside the config, or "module:function".'
            ) from None
        self.fingerprint = _fingerprint(function_name, self._function, module)

    def __call__(self, *arguments: Any, where: Callable[[], str]) -> Any:
        """Call the user's function. `where` describes the input, and is called only for an error message."""
        try:
            return self._function(*arguments)
        except Exception as error:
            problem = f"raised {type(error).__name__}: {first_line(error)}"
            raise self.error(problem, where(), "a result") from error

    def error(self, problem: str, where: str, expected: str) -> UserError:
        """The error for a call that went wrong. `problem` is what the hook did, such as "returned list"."""
        return UserError(f"{self.key} ({self.reference}) {problem}, at {where}.\nFix it so that it returns {expected}.")


def _load_module(reference: str) -> ModuleType:
    if reference.endswith(".py"):
        return _run_file(Path(reference))
    return importlib.import_module(reference)


def _run_file(path: Path) -> ModuleType:
    """Run a file as a new module. No import cache is involved, so an edit takes effect even in a notebook."""
    module = ModuleType(f"mlm_tpu_hook_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    folder = str(path.parent)
    sys.path.insert(0, folder)  # The file may import its neighbours.
    try:
        code = compile(path.read_bytes(), path, "exec")
        exec(code, module.__dict__)
    finally:
        sys.path.remove(folder)
    return module


def _fingerprint(function_name: str, function: Any, module: ModuleType) -> str:
    """A hash of the function's name, the module that the config names, and the module that defines the function."""
    defining_module = inspect.getmodule(function) or module
    # A notebook's module has no source, but its functions do.
    defining_source = _source_code(defining_module) or _source_code(function)
    parts = [function_name, _source_code(module), defining_source]
    distinct_parts = list(dict.fromkeys(parts))
    return hashlib.sha256(repr(distinct_parts).encode()).hexdigest()


def _source_code(module_or_function: Any) -> str:
    """The source code, or else a function's bytecode. It is empty for what is built in."""
    file = getattr(module_or_function, "__file__", None)
    if file and file.endswith(".py"):
        return Path(file).read_text(encoding="utf-8")
    try:
        return inspect.getsource(module_or_function)
    except (OSError, TypeError):
        return _describe_bytecode(module_or_function)


def _describe_bytecode(function: Any) -> str:
    code = getattr(function, "__code__", None)
    if code is None:
        return ""
    # The repr of nested code holds its memory address, which differs from run to run.
    constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
    return repr((code.co_code, code.co_names, constants))
