"""The modules beside a hook that it imports, found by reading their code."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_IMPORT_FUNCTIONS = ("import_module", "__import__")


def imports_of_script(file: Path) -> dict[str, Path]:
    """The neighbours that a file imports: as `helper`, or through a folder that it lies in, as `project.helper`."""
    neighbours = local_imports(file, file.parent)
    found = dict(neighbours)
    for importer in (file, *neighbours.values()):
        with suppress(SyntaxError, ValueError):
            names = imported_names(importer, file.parent)
            for folder in file.absolute().parents:
                if folder.name in names:
                    found = local_imports(importer.absolute(), folder.parent, only_package=folder.name) | found
    return found


def local_imports(file: Path, root: Path, only_package: str | None = None) -> dict[str, Path]:
    """The modules under `root` that `file` imports, directly or through one another, by name. `file` is not one."""
    found: dict[str, Path] = {}
    pending = [file]
    while pending:
        importer = pending.pop()
        try:
            names = imported_names(importer, root)
        except (SyntaxError, ValueError):  # Importing it says what is wrong, if it is ever imported.
            continue
        for name in names:
            top_level = name.partition(".")[0]
            is_wanted = top_level == only_package if only_package else top_level != "mlm_tpu"
            imported = module_file(name, root)
            if is_wanted and imported and imported != file and name not in found:
                found[name] = imported
                pending.append(imported)
    return dict(sorted(found.items()))


def imported_names(file: Path, root: Path) -> list[str]:
    """Each name that an import in the file may load as a module: `from a.b import c` gives a, a.b and a.b.c."""
    package = file.relative_to(root).parent.parts
    paths = [package]
    for node in ast.walk(ast.parse(file.read_bytes())):
        paths += _imported_paths(node, package)
    names = [".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)]
    return list(dict.fromkeys(names))


def _imported_paths(node: ast.AST, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    match node:
        case ast.Import(names=aliases):
            yield from (tuple(alias.name.split(".")) for alias in aliases)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            start = package[: len(package) - level + 1] if level else ()
            parent = (*start, *module.split(".")) if module else start
            yield from ((*parent, alias.name) for alias in aliases)
        case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[ast.Constant(str(name)), *_]):
            if called in _IMPORT_FUNCTIONS and not name.startswith("."):
                yield tuple(name.split("."))


def module_file(name: str, root: Path) -> Path | None:
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    path = root.joinpath(*name.split("."))
    candidates = (path / "__init__.py", path.with_suffix(".py"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)
