"""The reader of CoNLL and CoNLL-U: one word per line, with its tags, and a blank line between sentences."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from mlm_tpu.errors import UserError
from mlm_tpu.readers import context as limits
from mlm_tpu.readers.columns import find_columns, normalize_name
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import NOT_TEXT, InputFile, LineBlock, NumberedLine

EXTENSIONS = (".conll", ".conllu", ".conll03", ".conll2003", ".iob", ".iob2", ".bio", ".bioes", ".bmes")

_SAMPLE_LINES = 1000
_MIN_SHARE = 0.9  # of the first lines, for what they have in common to hold for the file
_MIN_SENTENCES = 3
_MAX_MEAN_SENTENCE_LENGTH = 100
_MAX_MEAN_WORD_LENGTH = 15
_CONLL_U_COLUMNS = 10
_CONLL_U_TAG_COLUMN = 3  # UPOS
_DOCUMENT_START = "-DOCSTART-"
_USUAL_WORD_NAMES = {"word", "words", "token", "tokens", "text", "form"}
_USUAL_TAG_NAMES = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "upos"}
_COMMENT = re.compile(r"# ?[\w.: -]+ =( |$)|# (id|newdoc|newpar)\b")  # "#" and "#hashtag" are words.
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # "3-4" is a contraction of two words, and "3.1" a word that is left out.
_ENTITY_TAG = re.compile(r"O|[BIESLUM]([-_]\S+)?")


class Sentence(NamedTuple):
    first_line: int
    words: list[str]
    tags: list[str] | None  # None in a file of words alone


class _Line(NamedTuple):
    number: int
    cells: list[str]


class _Columns(NamedTuple):
    width: int
    word: int
    tag: int | None
    is_numbered: bool  # The first column counts each sentence's words, as in CoNLL-U.
    header_line: int | None


def looks_like_conll(head: str) -> bool:
    """Whether the lines have one width and no phrases, and either entity tags or blank lines between sentences."""
    lines = LineBlock(1, head).lines()
    sentences = list(_group_lines(islice(lines, _SAMPLE_LINES)))
    rows = [line.cells for sentence in sentences for line in sentence]
    width = _commonest_width(rows)
    regular = [cells for cells in rows if len(cells) == width and " " not in "".join(cells)]
    if width < 2 or len(rows) < 2 or len(regular) < _MIN_SHARE * len(rows):
        return False
    tags = [cells[-1] for cells in regular]
    has_entity_tags = _holds_for_most(_ENTITY_TAG, tags) and any(len(tag) > 2 for tag in tags)
    if has_entity_tags:
        return len(sentences) > 1 or (width == 2 and "O" in tags)
    # A table of sequences or variants may have a few blank lines too.
    has_sentences = len(sentences) >= _MIN_SENTENCES and 2 <= len(rows) / len(sentences) <= _MAX_MEAN_SENTENCE_LENGTH
    has_words = sum(len(cells[0]) for cells in regular) <= _MAX_MEAN_WORD_LENGTH * len(regular)
    has_repeated_tags = len(set(tags)) <= len(tags) / 2
    return has_sentences and has_words and has_repeated_tags


def read_conll(file: InputFile, context: ReadContext) -> Iterator[RawRecord]:
    for sentence in read_sentences(file, context):
        yield RawRecord(" ".join(sentence.words), sentence.first_line)


def read_sentences(file: InputFile, context: ReadContext) -> Iterator[Sentence]:
    """A sentence with a bad line is one bad record."""
    first_sentences = list(_group_lines(islice(_lines(file, context), _SAMPLE_LINES)))
    if not first_sentences:
        return
    columns = _choose_columns(first_sentences, context)
    tags_note = "no tags" if columns.tag is None else f"the tag in column {columns.tag}"
    context.add_note(f"CoNLL, with the word in column {columns.word} and {tags_note}")
    for sentence in _group_lines(_within_limits(_lines(file, context), context)):
        lines = [line for line in sentence if _is_word(line, columns)]
        if lines and _check_lines(lines, columns, file, context):
            words = [line.cells[columns.word] for line in lines]
            tags = None if columns.tag is None else [line.cells[columns.tag] for line in lines]
            yield Sentence(lines[0].number, words, tags)


def _lines(file: InputFile, context: ReadContext) -> Iterator[NumberedLine]:
    """From the header's last line on, which names the columns."""
    lines = chain.from_iterable(block.lines() for block in file.line_blocks(keep_undecodable=True))
    return islice(lines, (context.options.header or 1) - 1, None)


def _within_limits(lines: Iterator[NumberedLine], context: ReadContext) -> Iterator[NumberedLine]:
    """The lines, until a sentence grows so long that it could exhaust the memory."""
    last_blank = 0
    characters = 0
    for number, line in lines:
        characters += len(line)
        if line.isspace():
            last_blank = number
            characters = 0
        context.check_record_size(characters, last_blank + 1)
        context.check_limit(number - last_blank, limits.MAX_RECORD_LINES, "lines", last_blank + 1)
        if len(line) > limits.MAX_COLUMNS:
            context.check_limit(line.count("\t") or line.count(" "), limits.MAX_COLUMNS, "columns", number)
        yield number, line


def _group_lines(lines: Iterable[NumberedLine]) -> Iterator[list[_Line]]:
    """The lines of each sentence, without the comments above it."""
    sentence: list[_Line] = []
    for number, line in lines:
        if not line.strip() or line.startswith(_DOCUMENT_START):
            if sentence:
                yield sentence
            sentence = []
        elif sentence or not _COMMENT.match(line):
            sentence.append(_Line(number, _split(line)))
    if sentence:
        yield sentence


def _split(line: str) -> list[str]:
    """Between tabs, a word may have a space in it. Other white space, such as a no-break space, is never a break."""
    line = line.rstrip(" \t\r\n")
    if "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    return [cell for cell in line.split(" ") if cell]


def _commonest_width(rows: list[list[str]]) -> int:
    """Of two widths that are as common, the greater: the other lines lack a tag."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _holds_for_most(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return sum(1 for cell in cells if pattern.fullmatch(cell)) >= _MIN_SHARE * len(cells)


def _choose_columns(sentences: list[list[_Line]], context: ReadContext) -> _Columns:
    options = context.options
    lines = list(chain.from_iterable(sentences))
    width = _commonest_width([line.cells for line in lines])
    first_cells = [line.cells[0] for line in lines if not line.cells[0].startswith("#")]
    is_numbered = width > 2 and "1" in first_cells and _holds_for_most(_WORD_NUMBER, first_cells)
    first = lines[0]
    has_header = _is_header(first.cells, context) if options.header is None else first.number == options.header
    names = first.cells if has_header and len(first.cells) == width else [""] * width

    word = _configured_column(options.columns, "data.column", names, context)
    if word is None:
        word = 1 if is_numbered else 0
    tag = _configured_column(options.label_columns, "data.label", names, context)
    if tag is None and word < width - 1:
        tag = _CONLL_U_TAG_COLUMN if is_numbered and width == _CONLL_U_COLUMNS else width - 1
    return _Columns(width, word, tag, is_numbered, first.number if has_header else None)


def _is_header(cells: list[str], context: ReadContext) -> bool:
    options = context.options
    names = set(map(normalize_name, cells))
    configured = [column for column in (*options.columns, *options.label_columns) if isinstance(column, str)]
    if configured:
        return names.issuperset(map(normalize_name, configured))
    return bool(names & _USUAL_WORD_NAMES) and normalize_name(cells[-1]) in _USUAL_TAG_NAMES


def _configured_column(wanted: tuple[int | str, ...], key: str, names: list[str], context: ReadContext) -> int | None:
    if not wanted:
        return None
    if len(wanted) > 1 or (isinstance(wanted[0], str) and not any(names)):
        raise UserError(
            f"{context.file} is CoNLL, whose {len(names)} column(s) have numbers from 0, "
            f"but {key} is {', '.join(map(str, wanted))}.\n"
            f"Set {key} to one number, or remove it: the word is in the first column, and the tag in the last."
        )
    return find_columns(names, (), wanted[0], key, context)[0]


def _is_word(line: _Line, columns: _Columns) -> bool:
    if line.number == columns.header_line:
        return False
    if not columns.is_numbered:
        return True
    number = line.cells[0]
    is_range_or_left_out = not number.isdecimal() and _WORD_NUMBER.fullmatch(number)
    return not number.startswith("#") and not is_range_or_left_out


def _check_lines(lines: list[_Line], columns: _Columns, file: InputFile, context: ReadContext) -> bool:
    """Whether all the lines are good. The first that is not is reported."""
    for number, cells in lines:
        if any(NOT_TEXT in cell for cell in cells):
            file.report_undecodable(number)
        elif len(cells) != columns.width:
            cause = f"the line has {len(cells)} column(s), but the others have {columns.width}"
            context.report_bad_record(number, cause, "Give each line one word and its tag")
        elif not cells[columns.word] or (columns.tag is not None and not cells[columns.tag]):
            context.report_bad_record(number, "the word or its tag is missing")
        else:
            continue
        return False
    return True
