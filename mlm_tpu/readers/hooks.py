"""A user's function, named as "module:function" or "file.py:function"."""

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
    def __init__(self, key: str, reference: str) -> None:
        self.key, self.reference = key, reference
        home, _, name = reference.rpartition(":")
        try:
            module = _run_file(Path(home)) if home.endswith(".py") else importlib.import_module(home)
            self._function = getattr(module, name)
        except Exception as error:  # It is the user's code.
            raise UserError(
                f"{key}: {reference} does not load ({type(error).__name__}: {first_line(error)}).\n"
                'Give "file.py:function", for a file beside the config, or "module:function".'
            ) from None
        sources = [
            name,
            _source(module),
            _source(inspect.getmodule(self._function) or module) or _source(self._function),
        ]
        self.fingerprint = hashlib.sha256(repr(list(dict.fromkeys(sources))).encode()).hexdigest()

    def __call__(self, *arguments: Any, where: Callable[[], str]) -> Any:
        try:
            return self._function(*arguments)
        except Exception as error:
            raise self.error(f"raised {type(error).__name__}: {first_line(error)}", where(), "a result") from error

    def error(self, deed: str, where: str, expected: str) -> UserError:
        return UserError(f"{self.key} ({self.reference}) {deed}, at {where}.\nMend it, so that it returns {expected}.")


def _run_file(path: Path) -> ModuleType:
    """Anew each time and without a bytecode cache, so that an edit counts even in a notebook."""
    module = sys.modules[f"mlm_tpu_hook_{path.stem}"] = ModuleType(f"mlm_tpu_hook_{path.stem}")
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))  # It may import its neighbours.
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    finally:
        sys.path.remove(str(path.parent))
    return module


def _source(thing: Any) -> str:
    """Of a module, or of a function in a notebook. Empty for what is built in."""
    if (file := getattr(thing, "__file__", None)) and file.endswith(".py"):
        return Path(file).read_text(encoding="utf-8")
    try:
        return inspect.getsource(thing)
    except (OSError, TypeError):
        code = getattr(thing, "__code__", None)
        return repr((code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)])) if code else ""
