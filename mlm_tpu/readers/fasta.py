"""FASTA, as upper-case residues without gaps or a final stop."""

import re
from collections.abc import Iterator

from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import InputFile

_COMMENTS = (";", "#", "!")
_LAYOUT = str.maketrans("", "", " \t\r\n\x1a0123456789")  # GenBank's numbers, and DOS's end of file
_FOREIGN = re.compile(r"[^A-Za-z*.-]")
_RESIDUES = re.compile(r"(?![A-Z][a-z]+\.?$)(\d+ +)?([A-Za-z*.-]{10} )*[A-Za-z*.-]+")  # perhaps in numbered blocks


def looks_like(head: str) -> bool:
    lines = [line.strip() for line in head.splitlines() if line.strip() and not line.startswith(_COMMENTS)]
    first = next((index for index, line in enumerate(lines[:5]) if line.startswith(">")), len(lines))
    body = [line for line in lines[first:] if not line.startswith(">")]
    return sum(bool(_RESIDUES.fullmatch(line)) for line in body) > 0.6 * len(body)


def read(stream: InputFile, reading: ReadContext) -> Iterator[RawRecord]:
    title: tuple[int, str] | None = None
    parts: list[str] = []
    size, is_sound = 0, True
    for number, line in stream.lines(checked=False):
        line = line.strip()
        if line.startswith(">"):
            if title and is_sound:
                yield _entry(*title, parts, reading)
            title, parts, size, is_sound = (number, line), [], 0, True
        elif not line or line.startswith(_COMMENTS) or not is_sound:
            continue
        elif not title:
            if len(line) >= 20 and _RESIDUES.fullmatch(line):
                is_sound = False
                reading.bad(number, "a sequence comes before any '>' line", "Add one, or set data.format=text")
        else:
            parts.append(line if line.isalpha() else line.translate(_LAYOUT))
            reading.require_size(size := size + len(line), title[0])
            if foreign := _FOREIGN.search(parts[-1]):
                is_sound = False
                shown = "a byte that is not text" if foreign[0] == "\0" else repr(foreign[0])
                reading.bad(number, f"{shown} is not a residue")
    if title and is_sound:
        yield _entry(*title, parts, reading)


def _entry(number: int, title: str, parts: list[str], reading: ReadContext) -> RawRecord:
    written = "".join(parts)
    upper = written.upper()
    ungapped = upper.replace("-", "").replace(".", "")
    reading.counts["fasta_lower_case"] += upper != written
    reading.counts["fasta_gaps"] += len(upper) - len(ungapped)
    reading.counts["fasta_stops"] += ungapped.endswith("*")
    return RawRecord(ungapped.rstrip("*"), number, next(iter(title[1:].replace("\0", "\ufffd").split()), ""))
