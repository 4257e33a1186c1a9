"""Plain text: a record to a line, a paragraph or a file."""

from collections.abc import Iterator
from itertools import dropwhile

from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import InputFile


def read(stream: InputFile, reading: ReadContext) -> Iterator[RawRecord]:
    unit, header = reading.options.unit or "line", reading.options.header or 0
    lines = dropwhile(lambda line: line[0] <= header, stream.lines())
    if unit == "line":
        for number, line in lines:
            if text := line.strip():
                yield RawRecord(text, number)
            else:
                reading.counts["empty"] += 1
        return

    gathered: list[str] = []
    first = size = 0
    for number, line in lines:
        if unit == "paragraph" and not line.strip():
            if gathered:
                yield RawRecord("".join(gathered).strip(), first)
            gathered, size = [], 0
            continue
        first = first if gathered else number
        gathered.append(line)
        reading.require_size(size := size + len(line), first)
    if gathered or unit == "file":
        yield RawRecord("".join(gathered).strip(), first or 1)
