"""What `launch` sends to the workers: this very code, the config, and the files that it names."""

import ast
import hashlib
import io
import re
import shlex
import sys
import tarfile
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from mlm_tpu.config.presets import PRESETS
from mlm_tpu.config.schema import Config, LaunchConfig, nest
from mlm_tpu.errors import UserError
from mlm_tpu.tpu.reachability import is_here

_PACKAGE = Path(__file__).parents[1]


class Bundle:
    def __init__(self, config: Config) -> None:
        self._launch, self._files = config.launch, {"worker.sh": Path(__file__).with_name("worker.sh").read_bytes()}
        given = config.flat(only_given=True)
        values = {
            key: self._sent(key, value) for key, value in given.items() if not key.startswith(("launch.", "cluster."))
        }
        if config.train.platform == "auto":
            values["train.platform"] = "tpu"
        self._files["config.yaml"] = yaml.safe_dump(nest(values), allow_unicode=True).encode()
        self._files["settings.sh"] = _settings(config.launch).encode()
        if not config.launch.image:
            self._add_code()
        self.digest = hashlib.sha256(repr(sorted(self._files.items())).encode()).hexdigest()[:16]

    def write(self, archive: Path) -> None:
        with tarfile.open(archive, "w:gz") as tar:
            for name, data in (self._files | {"digest": self.digest.encode()}).items():
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(data), 0o600
                tar.addfile(entry, io.BytesIO(data))
        archive.chmod(0o600)  # launch.env may hold a token.

    def _add_code(self) -> None:
        self._files |= {f"mlm_tpu/{file.relative_to(_PACKAGE)}": file.read_bytes() for file in _PACKAGE.rglob("*.py")}
        self._files |= {f"mlm_tpu/configs/{file.name}": file.read_bytes() for file in PRESETS.values()}
        self._files["mlm_tpu.dist-info/METADATA"] = f"Name: mlm-tpu\nVersion: {metadata.version('mlm-tpu')}\n".encode()
        self._files["requirements.txt"] = "\n".join([*_pinned_requirements(), *self._launch.packages]).encode()

    def _sent(self, key: str, value: Any) -> Any:
        """The value as a worker needs it. The files that it names join the bundle."""
        if isinstance(value, list):
            return [self._sent(key, item) for item in value]
        if isinstance(value, dict):
            return {name: self._sent(name, item) for name, item in value.items()}
        if value and key.endswith(("transform", "collate")):
            return self._hook(key, value)
        if key == "tokenizer.source" and is_here(value):
            path = Path(value).expanduser()
            beside = ("tokenizer_config.json", "vocab.json", f"{path.stem.replace('vocab', 'merges')}.txt")
            files = path.iterdir() if path.is_dir() else [path, *map(path.with_name, beside)]
            wanted = (
                file
                for file in files
                if file.is_file() and (file == path or file.suffix in (".json", ".txt", ".model"))
            )
            self._files |= {f"tokenizer/{file.name}": file.read_bytes() for file in wanted}
            return "tokenizer" if path.is_dir() else f"tokenizer/{path.name}"
        return value

    def _hook(self, key: str, reference: str) -> str:
        home, _, function = reference.rpartition(":")
        if not home.endswith(".py"):
            if home.partition(".")[0] in sys.stdlib_module_names or self._launch.packages or self._launch.image:
                return reference
            raise UserError(
                f"{key}: the workers have no module {home}.\nName its package in launch.packages, or give a file."
            )
        if not Path(home).is_file():
            raise UserError(f"{key}: there is no file {home}.\nPut it beside the config.")
        folder = f"hooks/{hashlib.sha256(Path(home).read_bytes()).hexdigest()[:8]}"
        self._add_with_neighbours(Path(home), Path(home).parent, folder)
        return f"{folder}/{Path(home).name}:{function}"

    def _add_with_neighbours(self, file: Path, root: Path, folder: str) -> None:
        if (name := f"{folder}/{file.relative_to(root)}") in self._files or not file.is_file():
            return
        self._files[name] = file.read_bytes()
        try:
            nodes = list(ast.walk(ast.parse(self._files[name])))
        except SyntaxError as error:
            raise UserError(f"{file}, line {error.lineno}: {error.msg}.\nMend the hook.") from None
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        for module in modules + [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]:
            if top := (module or "").partition(".")[0]:
                for neighbour in (root / f"{top}.py", *(root / top).rglob("*.py")):
                    self._add_with_neighbours(neighbour, root, folder)


def _settings(launch: LaunchConfig) -> str:
    """Users' values reach a worker in this file alone, never on a command line that a second shell reads."""
    return (
        f"python_version={sys.version_info.major}.{sys.version_info.minor}\n"
        f"image={shlex.quote(launch.image or '')}\n"
        f"variables=({shlex.join(f'{name}={value}' for name, value in launch.env.items())})\n"
        f"docker_flags=({shlex.join(f'--env={name}' for name in launch.env)})\n"
    )


def _pinned_requirements() -> list[str]:
    """Ours, at the versions that are installed here, so that the rehearsal and every new slice have the same."""
    pinned = []
    for requirement in metadata.requires("mlm-tpu") or ():
        name, extras = re.findall(r"^([\w.-]+)(\[.*?\])?", requirement)[0]
        if "extra ==" not in requirement and any(metadata.distributions(name=name)):
            pinned.append(f"{name}{'[tpu]' if name == 'jax' else extras}=={metadata.version(name)}")
    return pinned
