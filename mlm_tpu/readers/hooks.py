"""Hooks: functions of the user's that a config names as "module:function" or "file.py:function"."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from mlm_tpu.errors import Interrupted, UserError, first_line
from mlm_tpu.readers.local_imports import imports_of_script, local_imports, module_file

REFERENCE_FORMS = 'Give "file.py:NAME", for a file beside the config, or "module:NAME".'
_MODULE_PREFIX = "mlm_tpu_hook_"  # so that a hook's file never takes the place of a module
_INSTALLED_FOLDERS = ("site-packages", "dist-packages")
# The hash of each module that a hook has brought into this process, by its name
_loaded_digests: dict[str, str] = {}


class Hook:
    """A loaded hook. `key` is the config key that names it.

    Attributes:
        own_fingerprint: changes with the hook's own file.
        imports_fingerprint: changes with the modules beside it that it imports. It is None if there are none.
        fingerprint: changes with either.
        loads_in_workers: whether another process can load it. One from a notebook or the running script is only here.
    """

    def __init__(self, key: str, reference: str) -> None:
        self.key = key
        self.reference = reference
        module_reference, _, function_name = reference.rpartition(":")
        try:
            module, imports = _load_module(module_reference)
            self.function = getattr(module, function_name)
        except Exception as error:  # The user's code may raise anything.
            cause = first_line(error).replace(_MODULE_PREFIX, "")
            raise UserError(
                f"{key}: {reference} does not load ({type(error).__name__}: {cause}).\n{REFERENCE_FORMS}"
            ) from None
        self.own_fingerprint = _fingerprint(function_name, self.function, module)
        self.imports_fingerprint = _hash(imports) if imports else None
        self.fingerprint = _hash([self.own_fingerprint, imports]) if imports else self.own_fingerprint
        is_importable = module_reference != "__main__" and module.__spec__ is not None
        self.loads_in_workers = module_reference.endswith(".py") or is_importable

    def __reduce__(self) -> tuple[Any, ...]:
        code = (self.own_fingerprint, self.imports_fingerprint)
        # A run of the first release keeps another `fingerprint` than loading gives.
        return _load_again, (self.key, self.reference, code), {"fingerprint": self.fingerprint}

    def __call__(self, *arguments: Any, where: Callable[[], str]) -> Any:
        """Call the user's function. `where` describes the input, and is called only for an error message."""
        try:
            return self.function(*arguments)
        except Interrupted:  # A signal may arrive while the user's code runs.
            raise
        except Exception as error:
            problem = f"raised {type(error).__name__}: {first_line(error)}"
            raise self.error(problem, where(), "a result") from error

    def error(self, problem: str, where: str, expected: str) -> UserError:
        """The error for a call that went wrong. `problem` is what the hook did, such as "returned list"."""
        return UserError(f"{self.key} ({self.reference}) {problem}, at {where}.\nFix it so that it returns {expected}.")


def _load_again(key: str, reference: str, code: tuple[str, str | None]) -> Hook:
    """The hook of another process, which had these fingerprints of its file and its imports."""
    hook = Hook(key, reference)
    if (hook.own_fingerprint, hook.imports_fingerprint) != code:
        raise UserError(
            f"{key} ({reference}) changed while the data was being prepared, or differs between machines.\n"
            "Run the command again, with the same code on every machine."
        )
    return hook


def _load_module(reference: str) -> tuple[ModuleType, dict[str, str]]:
    """The module, and the hash of each local module that it imports, by name."""
    if reference.endswith(".py"):
        path = Path(reference)
        neighbours = imports_of_script(path)
        digests = _digests(neighbours)
        _forget(neighbours)
        _loaded_digests.update(digests)
        return _run_file(path), digests

    files = files_of_module(reference)
    digests = _digests(files)
    was_edited = any(_loaded_digests.get(name, current) != current for name, current in digests.items())
    if was_edited:
        _forget(files)
    else:
        _remove_bytecode(file for name, file in files.items() if name not in sys.modules)
    _loaded_digests.update(digests)
    # An empty __init__.py only marks a package.
    imports = {name: digests[name] for name, file in files.items() if name != reference and file.stat().st_size}
    return importlib.import_module(reference), imports


def files_of_module(name: str) -> dict[str, Path]:
    """An importable module, and the local ones that it imports. Of installed packages, only its own counts."""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("__main__", "mlm_tpu"):
        return {}
    try:
        spec = importlib.util.find_spec(package)  # For a top-level name, this runs no code.
    except ValueError:  # The module was made in memory.
        return {}
    if spec is None:
        return {}
    for place in spec.submodule_search_locations or [spec.origin or ""]:
        root = Path(place).parent
        file = module_file(name, root)
        if file:
            only_package = package if root.name in _INSTALLED_FOLDERS else None
            return {name: file} | local_imports(file, root, only_package)
    return {}


def _digests(files: dict[str, Path]) -> dict[str, str]:
    return {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items()}


def _forget(files: dict[str, Path]) -> None:
    """Make the next import run these modules as they are now, so that the code that runs is the code that is hashed."""
    for name, file in files.items():
        loaded_from = getattr(sys.modules.get(name), "__file__", None)
        is_this_file = loaded_from is not None and Path(loaded_from).resolve() == file.resolve()
        is_another_hooks = loaded_from is not None and name in _loaded_digests and not _is_library(loaded_from)
        if is_this_file or is_another_hooks:
            del sys.modules[name]
            parent, _, child = name.rpartition(".")
            vars(sys.modules.get(parent, ModuleType(parent))).pop(child, None)
    _remove_bytecode(files.values())
    importlib.invalidate_caches()


def _is_library(file: str) -> bool:
    return Path(file).is_relative_to(sys.base_prefix) or Path(file).is_relative_to(sys.prefix)


def _remove_bytecode(files: Iterable[Path]) -> None:
    """Python trusts bytecode if its source has the same size and the same time in whole seconds."""
    for file in files:
        if not _is_library(str(file)):
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(file))).unlink()


def _run_file(path: Path) -> ModuleType:
    """Run a file as a new module. No import cache is involved, so an edit takes effect even in a notebook."""
    module = ModuleType(_MODULE_PREFIX + path.stem)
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
    return _hash(distinct_parts)


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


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
