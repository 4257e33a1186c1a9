"""The configs that ship with the package."""

from pathlib import Path

from mlm_tpu.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries them inside the package; a checkout keeps them beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

PRESETS = {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"), key=lambda path: path.stem)}


def preset_text(name: str) -> str:
    if name not in PRESETS:
        raise UserError(f"There is no preset named {name}.\nChoose one of: {', '.join(PRESETS)}.")
    return PRESETS[name].read_text(encoding="utf-8")
