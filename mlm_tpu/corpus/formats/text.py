"""Plain text: a record to a line, a paragraph or a file."""

from collections.abc import Iterator
from itertools import dropwhile

from mlm_tpu.corpus.formats.reading import Reading, Row
from mlm_tpu.corpus.formats.streams import Stream


def read(stream: Stream, reading: Reading) -> Iterator[Row]:
    unit, header = reading.options.unit or "line", reading.options.header or 0
    lines = dropwhile(lambda line: line[0] <= header, stream.lines())
    if unit == "line":
        for number, line in lines:
            if text := line.strip():
                yield Row(text, number)
            else:
                reading.tally["empty"] += 1
        return

    gathered: list[str] = []
    first = size = 0
    for number, line in lines:
        if unit == "paragraph" and not line.strip():
            if gathered:
                yield Row("".join(gathered).strip(), first)
            gathered, size = [], 0
            continue
        first = first if gathered else number
        gathered.append(line)
        reading.require_size(size := size + len(line), first)
    if gathered or unit == "file":
        yield Row("".join(gathered).strip(), first or 1)
