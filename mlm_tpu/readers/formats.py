"""Telling a file's format, by its name or else its content, and reading it."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from mlm_tpu.errors import UserError
from mlm_tpu.readers import arrow, csv_files, fasta, json_files, text
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import COMPRESSED, InputFile
from mlm_tpu.storage import Location

_READERS: dict[str, Callable[[InputFile, ReadContext], Iterator[RawRecord]]] = {
    "text": text.read,
    "csv": csv_files.read,
    "tsv": partial(csv_files.read, usual="\t"),
    "json": json_files.read,
    "jsonl": json_files.read_lines,
    "parquet": arrow.read_parquet,
    "arrow": arrow.read_arrow,
    "fasta": fasta.read,
}
_EXTENSIONS = {name: name for name in _READERS} | {"txt": "text", "md": "text", "tab": "tsv", "ndjson": "jsonl"}
_EXTENSIONS |= dict.fromkeys(("fa", "faa", "fna", "ffn", "frn", "fas", "fsa", "mfa", "mpfa", "pep"), "fasta")
_BINARY = {rb"PAR1\x15": "parquet", rb"ARROW1\0|\xff\xff\xff\xff": "arrow"}
_NOT_READ = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet",
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
    rb"%PDF-": "a PDF",
    rb"version https://git-lfs": "a Git LFS pointer, not the data",
    rb"@.*\r?\n[A-Za-z]+\r?\n\+": "FASTQ",
}


def named_format(file: Location) -> str | None:
    suffixes = [suffix for suffix in map(str.lower, file.suffixes) if suffix not in COMPRESSED]
    return _EXTENSIONS.get(suffixes[-1][1:]) if suffixes else None


def read(file: Location, stream: InputFile, reading: ReadContext) -> Iterator[RawRecord]:
    options = reading.options
    found = options.format or _detect(file, stream, reading)
    if found in ("text", "fasta"):
        if options.group_column:
            raise UserError(f"{file} has no columns to hold out by.\nSet data.holdout_by=file, or remove it.")
        kind = "FASTA" if found == "fasta" else f"text, a record to a {options.unit or 'line'}"
        reading.note(kind + ", where data.column has no effect" * bool(options.columns))
    return _READERS[found](stream, reading)


def _detect(file: Location, stream: InputFile, reading: ReadContext) -> str:
    for mark, what in _NOT_READ.items():
        if re.match(mark, stream.head):
            raise UserError(f"{file} is {what}.\nUnpack it, or save it as text, CSV, JSON Lines, Parquet or FASTA.")
    if binary := next((name for mark, name in _BINARY.items() if re.match(mark, stream.head)), None):
        return binary
    named, head, options = named_format(file), stream.head_text, reading.options
    if named == "json" and json_files.is_one_a_line(head):
        return "jsonl"
    if named == "jsonl" and re.match(r"\s*\[\s*\{", head):
        return "json"
    if named not in (None, "text"):
        return named
    if options.unit:
        return "text"
    if fasta.looks_like(head):
        return "fasta"
    if options.delimiter:
        return "csv"
    if named and not options.columns:
        return named
    if re.match(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|"[^\n]*"\s*[],]))', head):
        return "jsonl" if json_files.is_one_a_line(head) else "json"
    return "csv" if csv_files.looks_like(head) or (options.columns and not named) else "text"
