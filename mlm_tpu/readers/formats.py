"""Detecting a file's format, by its name or else its content, and calling that format's reader."""

import re
from collections.abc import Callable
from pathlib import PurePath

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.errors import UserError
from mlm_tpu.readers import conll
from mlm_tpu.readers.arrow import read_arrow, read_parquet
from mlm_tpu.readers.columns import configured_columns
from mlm_tpu.readers.context import Detected, ReadContext
from mlm_tpu.readers.csv_detection import looks_like_csv
from mlm_tpu.readers.csv_files import read_csv, read_tsv
from mlm_tpu.readers.fasta import looks_like_fasta, read_fasta
from mlm_tpu.readers.input_file import COMPRESSION_SUFFIXES, InputFile
from mlm_tpu.readers.json_files import looks_like_json_lines, read_json, read_json_lines
from mlm_tpu.readers.records import RecordStream
from mlm_tpu.readers.text import read_text
from mlm_tpu.storage import Location

_READERS: dict[str, Callable[[InputFile, ReadContext], RecordStream]] = {
    "text": read_text,
    "csv": read_csv,
    "tsv": read_tsv,
    "json": read_json,
    "jsonl": read_json_lines,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "fasta": read_fasta,
    "conll": conll.read_conll,
}
# A corpus's fingerprint includes the format that each file's extension names, so a change here orphans caches.
_EXTENSIONS = {
    "text": (".text", ".txt", ".md"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "json": (".json",),
    "jsonl": (".jsonl", ".ndjson"),
    "parquet": (".parquet",),
    "arrow": (".arrow",),
    "fasta": (".fasta", ".fa", ".faa", ".fna", ".ffn", ".frn", ".fas", ".fsa", ".mfa", ".mpfa", ".pep"),
}
_BINARY_FORMAT_BY_MAGIC = {
    rb"PAR1\x15": "parquet",
    rb"ARROW1\0|\xff\xff\xff\xff": "arrow",
}
_UNSUPPORTED_BY_MAGIC = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet",
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
    rb"%PDF-": "a PDF",
    rb"version https://git-lfs": "a Git LFS pointer, not the data",
    rb"@.*\r?\n[A-Za-z]+\r?\n\+": "FASTQ",
}
_LIST_OF_OBJECTS_START = re.compile(r"\s*\[\s*\{")
_JSON_START = re.compile(
    r'\s*\{\s*"[^"\n]*"\s*:'  # an object
    r'|\s*\[\s*\{\s*"'  # a list of objects
    r'|\s*\[\s*"[^\n]*"\s*[],]'  # a list of strings
)


def format_from_extension(path: Location | PurePath) -> str | None:
    """The format that a file's last extension names, not counting those of compression."""
    extension = _extension(path)
    for format_name, extensions in _EXTENSIONS.items():
        if extension in extensions:
            return format_name
    return None


def _extension(path: Location | PurePath) -> str:
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in COMPRESSION_SUFFIXES]
    return suffixes[-1] if suffixes else ""


def read_records(path: Location, file: InputFile, context: ReadContext) -> RecordStream:
    """The records of `file`, which was opened from `path`."""
    options = context.options
    format_name = detect_format(path, file, options)
    context.detected = Detected(format_name, file.head_text)
    has_columns = format_name not in ("text", "fasta")
    if options.group_column and (not has_columns or format_name == "conll"):
        raise UserError(
            f"{path} has no columns, but data.holdout_by names one.\nSet data.holdout_by=file, or remove it."
        )
    if not has_columns:
        context.add_note(_describe_columnless(format_name, options))
    return _READERS[format_name](file, context)


def _describe_columnless(format_name: str, options: ReadingOptions) -> str:
    unit = options.unit or "line"
    description = "FASTA" if format_name == "fasta" else f"text, one record per {unit}"
    if options.columns:
        description += ", where data.column has no effect"
    return description


def detect_format(path: Location, file: InputFile, options: ReadingOptions) -> str:
    if options.format:
        return options.format
    unsupported = _match_magic(file.head, _UNSUPPORTED_BY_MAGIC)
    if unsupported:
        raise UserError(f"{path} is {unsupported}.\nUnpack it, or save it as text, CSV, JSON Lines, Parquet or FASTA.")
    binary_format = _match_magic(file.head, _BINARY_FORMAT_BY_MAGIC)
    if binary_format:
        return binary_format

    named_format = format_from_extension(path)
    head = file.head_text
    if named_format is None or named_format == "text":
        return _format_from_content(head, options, is_named_as_text=named_format == "text")
    # JSON and JSON Lines often carry each other's extension.
    if named_format == "json" and looks_like_json_lines(head):
        return "jsonl"
    if named_format == "jsonl" and _LIST_OF_OBJECTS_START.match(head):
        return "json"
    return named_format


def detect_row_format(path: Location, file: InputFile, options: ReadingOptions) -> str:
    """As `detect_format`, but it knows CoNLL too. Pretraining must go on reading such a file as stored runs did."""
    format_name = detect_format(path, file, options)
    if options.format or options.unit or format_name in ("parquet", "arrow"):
        return format_name
    if _extension(path) in conll.EXTENSIONS:
        return "conll"
    may_be_conll = format_from_extension(path) in (None, "text", "tsv") and format_name not in ("json", "jsonl")
    if may_be_conll and options.delimiter in (None, "\t", " ") and conll.looks_like_conll(file.head_text):
        return "conll"
    return format_name


def _match_magic(head: bytes, name_by_magic: dict[bytes, str]) -> str | None:
    for pattern, name in name_by_magic.items():
        if re.match(pattern, head):
            return name
    return None


def _format_from_content(head: str, options: ReadingOptions, *, is_named_as_text: bool) -> str:
    """The format of a file whose extension is unknown, or says only that it is text."""
    if options.unit:
        return "text"
    if looks_like_fasta(head):
        return "fasta"
    if options.delimiter:
        return "csv"
    has_columns = bool(configured_columns(options))
    if is_named_as_text and not has_columns:
        return "text"
    if _JSON_START.match(head):
        return "jsonl" if looks_like_json_lines(head) else "json"
    if looks_like_csv(head):
        return "csv"
    if has_columns and not is_named_as_text:
        return "csv"
    return "text"
