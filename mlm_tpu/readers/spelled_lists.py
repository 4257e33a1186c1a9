"""Lists that were saved in a CSV cell: `["a", "b"]` by JSON, `['a', 'b']` by pandas and `['a' 'b']` by NumPy."""

import ast
import re
import warnings

_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_NUMBER = r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_CONSTANTS = {"True": "true", "true": "true", "False": "false", "false": "false"}
_CONSTANTS |= dict.fromkeys(["None", "null", "nan", "NaN"], "")
_VALUE = "|".join([_STRING, _NUMBER, *_CONSTANTS])
# NumPy 2 spells the items of a Python list as np.int64(3).
_ITEM = re.compile(rf"(?:np\.\w+\()?({_VALUE})\)?(?:\s*,\s*|\s+|\Z)")


def parse_list(cell: str) -> list[str] | None:
    """The items as text, or None if the cell does not spell a flat list."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    body = cell[1:-1].strip()
    items = []
    position = 0
    while position < len(body):
        match = _ITEM.match(body, position)
        item = _item_text(match[1]) if match else None
        if match is None or item is None:
            return None
        items.append(item)
        position = match.end()
    return items


def is_abbreviated_list(cell: str) -> bool:
    """NumPy spells an array of over 1,000 items as `[0 1 2 ... 7 8 9]`."""
    return " ... " in cell and parse_list(cell.replace(" ... ", " ")) is not None


def _item_text(spelling: str) -> str | None:
    if not spelling.startswith(("'", '"')):
        return _CONSTANTS.get(spelling, spelling)
    if "\\" not in spelling:
        return spelling[1:-1]
    # JSON may escape a slash, and writes an emoji as two surrogates. Otherwise its escapes are Python's.
    literal = re.sub(r"(\\\\)|\\(/)", r"\1\2", spelling)
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes, which stay as they are
            text: str = ast.literal_eval(literal)
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except (SyntaxError, ValueError):
        return None
