"""The text encoding of a file. Only Unicode is detected, since a wrongly guessed legacy encoding would go unnoticed."""

import codecs
import math

import charset_normalizer
from charset_normalizer.utils import identify_sig_or_bom


def choose_encoding(head: bytes, configured: str | None) -> str:
    """The encoding of a file that starts with `head`. A byte-order mark wins over data.encoding."""
    marked, _ = identify_sig_or_bom(head)
    if marked in ("utf_8", "utf_16", "utf_32"):
        return codecs.lookup(marked).name
    if configured == "utf-16":
        return _unmarked_utf16(head) or configured
    return configured or _unmarked_utf16(head) or "utf-8"


def _unmarked_utf16(head: bytes) -> str | None:
    """The encoding of Latin text in UTF-16 without a byte-order mark, or None for anything else."""
    if b"\0" not in head:
        return None
    # charset_normalizer drops an encoding at its first error. In whole pairs of ASCII bytes there can be none,
    # even if the head is damaged or ends in the middle of a character.
    whole_pairs = head[: len(head) // 2 * 2]
    sample = whole_pairs.decode("ascii", "replace").encode("ascii", "replace")
    # Without a threshold, tables and sequences are not rejected for being unlike prose.
    matches = charset_normalizer.from_bytes(sample, cp_isolation=["utf_16_le", "utf_16_be"], threshold=math.inf)
    for match in matches:
        # Any UTF-8 or cp1252 text is also valid UTF-16, as Chinese characters.
        if _is_mostly_ascii(str(match)):
            return codecs.lookup(match.encoding).name
    return None


def _is_mostly_ascii(text: str) -> bool:
    ascii_characters = text.replace("\0", "").encode("ascii", "ignore")
    return len(ascii_characters) > len(text) / 2
