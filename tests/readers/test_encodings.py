"""Turning bytes into text: which encodings are detected, and what happens to bytes that are not text."""

import codecs
import gzip
import json

import pytest

from mlm_tpu import UserError
from mlm_tpu.readers.input_file import HEAD_BYTES
from tests.support import read

UNMARKED = ["utf-8", "utf-16-le", "utf-16-be"]
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
BOM = "\ufeff"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.txt"


def assert_only_this_line_is_bad(file, line, good_records, **options):
    with pytest.raises(UserError, match=rf"line {line}: this is not \S+ text"):
        read(file, **options)
    assert read(file, on_error="skip", **options) == good_records


@pytest.mark.parametrize("encoding", MARKED)
@pytest.mark.parametrize("options", [{}, {"encoding": "cp1252"}])
def test_a_byte_order_mark_decides_the_encoding(file, encoding, options):
    file.write_bytes(f"{BOM}東京 😀\ncafé".encode(encoding))
    assert read(file, **options) == ["東京 😀", "café"]


@pytest.mark.parametrize("encoding", UNMARKED)
@pytest.mark.parametrize("text", ["a", "ab\ncd", "“Łódź”, she said.\ncafé", "1,2;3|4\n#$%&", "MKVLAAGIVG" * 50])
def test_latin_text_needs_no_byte_order_mark(file, encoding, text):
    file.write_bytes(text.encode(encoding))
    assert read(file) == text.split("\n")


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café"), ("shift_jis", "東京"), ("utf-16-le", "東京")])
def test_other_encodings_are_read_only_when_they_are_configured(file, encoding, text):
    file.write_bytes(text.encode(encoding))
    assert read(file, encoding=encoding) == [text]
    with pytest.raises(UserError, match=r"not utf-8 text.*\n.*data.encoding"):
        read(file)


@pytest.mark.parametrize("bad_line", [b"caf\xe9", b"caf\xe9s", b"\0", b"b\0", b"\0b", b"\xe9\0", b"\xe6\x9d"])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_bad_byte_or_a_nul_does_not_make_a_file_utf16(file, bad_line, position):
    lines = [b"one", b"two"]
    lines.insert(position, bad_line)
    file.write_bytes(b"\n".join(lines))
    assert_only_this_line_is_bad(file, position + 1, ["one", "two"])


@pytest.mark.parametrize(
    ("encoding", "mark", "bad_bytes"),
    [
        ("utf-8", "", b"\xff"),
        ("utf-8", BOM, b"\xff"),
        ("utf-16-le", "", b"\x00\xd8"),
        ("utf-16-le", BOM, b"\x00\xd8"),
        ("utf-16-be", BOM, b"\x00\x00"),
        ("utf-32-le", BOM, b"\x00\x00\x11\x00"),
    ],
)
@pytest.mark.parametrize("lines_above", [1, 20_000])
def test_a_bad_line_is_skipped_alone_wherever_it_is(tmp_path, encoding, mark, bad_bytes, lines_above):
    above = [f"line {number}" for number in range(lines_above)]
    start = mark + "\n".join(above) + "\nbad"
    file = tmp_path / "a.txt.gz"
    file.write_bytes(gzip.compress(start.encode(encoding) + bad_bytes + "\nlast".encode(encoding)))
    assert_only_this_line_is_bad(file, lines_above + 1, [*above, "last"])


def test_a_bad_byte_in_a_configured_encoding_is_skipped_alone(file):
    file.write_bytes(b"caf\xe9\nbad\x81\nlast")
    assert_only_this_line_is_bad(file, 2, ["café", "last"], encoding="cp1252")


@pytest.mark.parametrize("encoding", MARKED)
def test_a_file_that_ends_within_a_character_loses_only_its_last_line(file, encoding):
    file.write_bytes(f"{BOM}one\ntwo\ncafé".encode(encoding)[:-1])
    assert_only_this_line_is_bad(file, 3, ["one", "two"])


@pytest.mark.parametrize("encoding", MARKED)
def test_a_literal_replacement_character_is_text(file, encoding):
    file.write_bytes(f"{BOM}caf\ufffd".encode(encoding))
    assert read(file) == ["caf\ufffd"]


@pytest.mark.parametrize("encoding", MARKED)
def test_a_literal_replacement_character_is_text_beside_a_bad_line(file, encoding):
    file.write_bytes(f"{BOM}bad\ud800\ncaf\ufffd".encode(encoding, "surrogatepass"))
    assert_only_this_line_is_bad(file, 1, ["caf\ufffd"])


@pytest.mark.parametrize("encoding", UNMARKED)
def test_the_head_may_end_within_a_character(file, encoding):
    letters = (HEAD_BYTES - 2) // len("a".encode(encoding))
    text = "a" * letters + "😀"
    file.write_bytes(text.encode(encoding))
    assert read(file) == [text]


def test_a_long_json_document_is_decoded_completely_or_refused(tmp_path):
    records = [f"naïve {number}" for number in range(20_000)]
    document = codecs.BOM_UTF8 + json.dumps(records, ensure_ascii=False).encode()
    file = tmp_path / "a.json"
    file.write_bytes(document)
    assert read(file) == records
    file.write_bytes(document.replace(b"19999", b"\xe9"))
    with pytest.raises(UserError, match="not valid JSON in utf-8"):
        read(file, on_error="skip")
