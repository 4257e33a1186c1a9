"""The demo corpus: the language reference that ships with every CPython."""

import re
from collections.abc import Iterator
from pathlib import Path

from mlm_tpu.readers.context import RawRecord

_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_RULE = re.compile(r"[-=*~+]{4,}")  # under a heading, or around a table


def demo_file() -> Path:
    """The module that holds the language reference."""
    from pydoc_data import topics

    return Path(topics.__file__)


def read_demo() -> Iterator[RawRecord]:
    """The reference's paragraphs, each once, although its topics repeat one another's sections."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    for topic in topics.values():
        for paragraph in _PARAGRAPH_BREAK.split(topic):
            words = _RULE.sub(" ", paragraph).split()
            text = " ".join(words)
            if text and text not in seen:
                seen.add(text)
                yield RawRecord(text, len(seen))
