"""The user's code that runs on the devices: `model.block` and `objective.extra_loss`.

Running it imports JAX, which preparing data must not. So unlike a data hook, it is fingerprinted from its source alone.
"""

import hashlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlm_tpu.cache import digest
from mlm_tpu.config.definitions import describe_definition
from mlm_tpu.errors import Interrupted, UserError, first_line
from mlm_tpu.readers.hooks import REFERENCE_FORMS, Hook, files_of_module
from mlm_tpu.readers.local_imports import imports_of_script, local_imports


@dataclass(frozen=True)
class ModelCode:
    """A class or a function of the user's. Two are equal if they have the same code, wherever it lies."""

    key: str = field(compare=False)  # the config key that names it
    reference: str = field(compare=False)  # "file.py:NAME" or "module:NAME"
    fingerprint: str  # of the code and the arguments
    arguments: Mapping[str, Any] = field(default_factory=dict, compare=False)  # `model.block_args`
    may_run: bool = field(default=False, compare=False)  # only if the user's own config or local run names it
    _loaded: list[Any] = field(default_factory=list, init=False, compare=False, repr=False)

    @classmethod
    def from_config(cls, key: str, reference: str, arguments: Mapping[str, Any] | None = None) -> "ModelCode":
        arguments = arguments or {}
        return cls(key, reference, _fingerprint(key, reference, arguments), arguments, may_run=True)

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
        if _fingerprint(self.key, self.reference, self.arguments) != self.fingerprint:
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
    def explaining_errors(self, remedy: str) -> Iterator[None]:
        """An exception from the code becomes a message with its line. The traceback would be mostly JAX's."""
        try:
            yield
        except (Interrupted, UserError):
            raise
        except Exception as error:
            module = getattr(self.load(), "__module__", None)
            places = [
                f" in {frame.f_code.co_name}, line {line}"
                for frame, line in traceback.walk_tb(error.__traceback__)
                if frame.f_globals.get("__name__") == module
            ]
            where = places[-1] if places else ""
            raise self.error(f"raised {type(error).__name__}{where}: {first_line(error)}\n{remedy}") from error

    def error(self, message: str) -> UserError:
        return UserError(f"{self.key} ({self.reference}) {message}")

    def _require_may_run(self) -> None:
        if not self.may_run:
            raise UserError(
                f"The model's layers are the user's class {self.name}. Code runs only if your own config or a run on "
                "this machine names it, never from an export or a bucket.\n"
                "Use the run's folder on this machine, or a config that sets model.block."
            )


def _fingerprint(key: str, reference: str, arguments: Mapping[str, Any]) -> str:
    location, _, name = reference.rpartition(":")
    code = _definition_in_main(key, name) if location == "__main__" else _file_hashes(key, location)
    return digest([name, code, arguments] if arguments else [name, code])


def _file_hashes(key: str, location: str) -> dict[str, str]:
    """Of the file or the module, and of those beside it that it imports."""
    if location.endswith(".py"):
        file = Path(location)
        files = {"": file} | imports_of_script(file) if file.is_file() else {}
    else:
        files = files_of_module(location)
    if not files:
        raise UserError(f"{key}: there is no file or module {location}.\n{REFERENCE_FORMS}")
    return {module: hashlib.sha256(file.read_bytes()).hexdigest() for module, file in files.items()}


def _definition_in_main(key: str, name: str) -> Any:
    """Of a notebook or the running script, only what the definition uses counts: the rest changes from run to run."""
    definition = getattr(sys.modules["__main__"], name, None)
    if definition is None:
        raise UserError(
            f"{key}: {name} was defined in a notebook or a script, and this program has no such name.\n"
            "Define it here too. To use it from the command line, train with the code in a file of its own."
        )
    return describe_definition(definition, "__main__")
