"""YAML text as a tree of nodes, within limits that keep a small file from taking minutes or gigabytes."""

import re
from typing import Any

import yaml

MAX_CHARACTERS = 4_000_000
MAX_VALUE_CHARACTERS = 65_536
MAX_VALUES = 100_000
MAX_DEPTH = 16

_STANDARD_TAG = "tag:yaml.org,2002:"
NULL_TAG = f"{_STANDARD_TAG}null"
# A line's indentation, its dashes, and its key with the space after it.
_LINE_START = re.compile(r"^[ \xa0-]*(?:[\w.]+:[ \xa0]*)?", re.MULTILINE)
_KEY_NAME = re.compile(r"[\w.-]{0,80}")


class YamlRefusal(Exception):
    """Valid YAML that a config may not hold. The message has the cause and the remedy, and quotes no value."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


def compose(text: str) -> yaml.Node | None:
    """Raises `YamlRefusal`, or PyYAML's own errors."""
    # Text that is copied from a web page has no-break spaces, which YAML takes for letters.
    text = _LINE_START.sub(lambda start: start[0].replace("\xa0", " "), text)
    loader = _BoundedLoader(text)
    try:
        return loader.get_single_node()
    except (ValueError, OverflowError):  # PyYAML does not check the number in a \U escape.
        raise YamlRefusal("a \\U escape is not a character.\nUse single quotes.", loader.line + 1) from None


def to_python(node: yaml.Node, depth: int = 0) -> Any:
    """Scalars stay text, and the schema converts them. YAML would make `1e-4` a string and `007` a number."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == NULL_TAG else node.value
    if depth == MAX_DEPTH:  # Aliases can nest deeper than the text does.
        raise _too_deep(node.start_mark.line + 1)
    if isinstance(node, yaml.SequenceNode):
        # In a list, `null` stays text: it can only be the name of a file or a column.
        return [item.value if isinstance(item, yaml.ScalarNode) else to_python(item, depth + 1) for item in node.value]
    mapping = {}
    for key, value in node.value:
        if key.value in mapping:
            raise YamlRefusal(f"{quote_key(key.value)} is set twice.\nKeep one of the two.", key.start_mark.line + 1)
        mapping[key.value] = to_python(value, depth + 1)
    return mapping


def quote_key(key: str) -> str:
    """A key for a message. What follows a sign such as = may be a mistyped secret, and is left out."""
    name = _KEY_NAME.match(key)
    assert name, "the pattern matches the empty string"
    return key if name[0] == key else f"{name[0]}..."


def _too_deep(line: int) -> YamlRefusal:
    return YamlRefusal(f"it is nested more than {MAX_DEPTH} deep.\nNo key takes such a value.", line)


class _BoundedLoader(yaml.SafeLoader):
    """An alias counts as a copy of what it stands for, since that is what it becomes."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._characters = 0
        self._anchor_sizes: dict[str, tuple[int, int]] = {}  # values and characters

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchor_sizes:
                raise YamlRefusal(
                    "this alias has no finished anchor before it.\nQuote a value that starts with *.", line
                )
            self._count(*self._anchor_sizes[event.anchor], line)
            return super().compose_node(parent, index)
        if event.tag and not event.tag.startswith(_STANDARD_TAG):
            raise YamlRefusal("a config takes no YAML tags.\nQuote a value that starts with !.", line)
        if self._depth == MAX_DEPTH:
            raise _too_deep(line)
        characters = len(event.value) if isinstance(event, yaml.ScalarEvent) else 0
        if characters > MAX_VALUE_CHARACTERS:
            raise YamlRefusal(
                f"a value may have {MAX_VALUE_CHARACTERS:,} characters.\nIf this file is data, name it in data.train.",
                line,
            )

        values_before = self._values
        characters_before = self._characters
        self._count(1, characters, line)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._anchor_sizes[event.anchor] = (self._values - values_before, self._characters - characters_before)

        if isinstance(node, yaml.MappingNode):
            node.value = _join_thousands(node.value)
            _require_plain_keys(node)
        return node

    def _count(self, values: int, characters: int, line: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise YamlRefusal(
                f"a config may have {MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters, with each alias written "
                "out.\nName many files by their folder, or by a glob.",
                line,
            )


def _join_thousands(pairs: list[tuple[yaml.Node, yaml.Node]]) -> list[tuple[yaml.Node, yaml.Node]]:
    """In `{steps: 10,000}`, YAML reads the value 10, and then a key 000 without a value."""
    joined: list[tuple[yaml.Node, yaml.Node]] = []
    for key, value in pairs:
        if joined and value.value == "" and _continues_number(joined[-1][1], key):
            name, number = joined.pop()
            joined.append(
                (name, yaml.ScalarNode(number.tag, f"{number.value},{key.value}", number.start_mark, key.end_mark))
            )
        else:
            joined.append((key, value))
    return joined


def _continues_number(number: yaml.Node, digits: yaml.Node) -> bool:
    are_scalars = isinstance(number, yaml.ScalarNode) and isinstance(digits, yaml.ScalarNode)
    if not are_scalars or digits.start_mark.index != number.end_mark.index + 1:
        return False
    return bool(re.fullmatch(r"[\d,]{1,20}", number.value) and re.fullmatch(r"\d{3}", digits.value))


def _require_plain_keys(mapping: yaml.MappingNode) -> None:
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise YamlRefusal(
                "a key is a list or a mapping.\nUse a name, and quote a value that starts with {.",
                key.start_mark.line + 1,
            )
