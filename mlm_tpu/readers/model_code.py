"""The user's code that runs on the devices: `model.block` and `objective.extra_loss`.

Running it imports JAX, which preparing data must not. So unlike a data hook, it is fingerprinted from its source alone.
"""

import hashlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlm_tpu.cache import digest
from mlm_tpu.errors import Interrupted, UserError, first_line
from mlm_tpu.readers.hooks import Hook, files_of_module, source_code
from mlm_tpu.readers.local_imports import imports_of_script, local_imports

_FORMS = 'Give "file.py:NAME", for a file beside the config, or "module:NAME".'


@dataclass(frozen=True)
class ModelCode:
    """A class or a function of the user's. Two are equal if they have the same code, wherever it lies."""

    key: str = field(compare=False)  # the config key that names it
    reference: str = field(compare=False)  # "file.py:NAME" or "module:NAME"
    fingerprint: str
    may_run: bool = field(default=False, compare=False)  # only if the user's own config or local run names it
    _loaded: list[Any] = field(default_factory=list, init=False, compare=False, repr=False)

    @classmethod
    def from_config(cls, key: str, reference: str) -> "ModelCode":
        return cls(key, reference, _fingerprint(key, reference), may_run=True)

    @property
    def name(self) -> str:
        return self.reference.rpartition(":")[2]

    @property
    def location(self) -> str:
        """The file or the module."""
        return self.reference.rpartition(":")[0]

    def load(self) -> Any:
        """The class or the function. Its file runs at the first call."""
        if not self._loaded:
            self._require_may_run()
            self.require_unchanged()
            self._loaded.append(Hook(self.key, self.reference).function)
        return self._loaded[0]

    def require_unchanged(self) -> None:
        if _fingerprint(self.key, self.reference) != self.fingerprint:
            raise self.error("has other code than the model was made with.\nRestore that code.")

    def portable_files(self) -> dict[str, Path]:
        """Its file and the neighbours that it imports, by their paths from its folder. Empty if it needs others."""
        file = Path(self.location)
        if file.suffix != ".py":
            return {}
        neighbours = local_imports(file, file.parent)
        if neighbours != imports_of_script(file):
            return {}
        return {str(path.relative_to(file.parent)): path for path in (file, *neighbours.values())}

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """An exception from the code becomes a message with its line. The traceback would be mostly JAX's."""
        try:
            yield
        except (Interrupted, UserError):
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self.location]
            where = f" at line {lines[-1]}" if lines else ""
            raise self.error(
                f"raised {type(error).__name__}{where}: {first_line(error)}\n"
                "Fix it. docs/own-code.md describes the arguments that it gets."
            ) from error

    def error(self, message: str) -> UserError:
        return UserError(f"{self.key} ({self.reference}) {message}")

    def _require_may_run(self) -> None:
        if not self.may_run:
            raise UserError(
                f"The model's layers are the user's class {self.name}. Code runs only if your own config or a run on "
                "this machine names it, never from an export or a bucket.\n"
                "Use the run's folder on this machine, or a config that sets model.block."
            )


def _fingerprint(key: str, reference: str) -> str:
    location, _, name = reference.rpartition(":")
    if location == "__main__":
        return digest([name, _source_in_main(key, name)])
    if location.endswith(".py"):
        file = Path(location)
        files = {"": file} | imports_of_script(file) if file.is_file() else {}
    else:
        files = files_of_module(location)
    if not files:
        raise UserError(f"{key}: there is no file or module {location}.\n{_FORMS}")
    return digest([name, {module: hashlib.sha256(file.read_bytes()).hexdigest() for module, file in files.items()}])


def _source_in_main(key: str, name: str) -> list[str]:
    """Of a notebook or the running script, only the definition counts: the rest changes from run to run."""
    definition = getattr(sys.modules["__main__"], name, None)
    if definition is None:
        raise UserError(
            f"{key}: {name} was defined in a notebook or a script, and this program has no such name.\n"
            "Define it here too. To use it from the command line, train with the code in a file of its own."
        )
    if not inspect.isclass(definition):
        return [source_code(definition)]
    # Before Python 3.13, `inspect` finds the source of a notebook's functions, but not of its classes.
    own_classes = [base for base in definition.__mro__ if base.__module__ == "__main__"]
    members = [member for base in own_classes for member in vars(base).values()]
    return [source_code(member) for member in members if inspect.isfunction(member)]
