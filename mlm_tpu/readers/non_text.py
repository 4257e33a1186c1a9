"""Recognising records that are not text or sequences: URLs, file names, ids, JSON and the like."""

import re
from collections.abc import Sequence

from mlm_tpu.readers.columns import NUMBER

URLS = "URLs"
FILE_NAMES = "file names"
JSON = "raw JSON"
MARKUP = "markup"
IDS = "ids"
NUMBERS = "numbers or dates"
LABELS = "only a few labels"
BASE64 = "base64"
CONSTANT = "the same value throughout"

_JUDGED_CHARACTERS = 2000  # of each record
_MIN_SHARE = 0.8
_MIN_JSON_SHARE = 0.6
_MIN_MARKUP_SHARE = 0.25
_MIN_CONSTANT_RECORDS = 3
_MAX_LABELS = 5
_MIN_RECORDS_PER_LABEL = 4
_LABEL = re.compile(r"[\[(<]?[A-Za-z][a-z_/-]{0,20}( [a-z]{1,20})?[\])>]?")  # also a placeholder, as [deleted]

_EXTENSIONS = (
    "pdf|txt|docx?|xlsx?|pptx?|rtf|odt|epub|md|tex|html?|xml|jsonl?|csv|tsv|parquet|png|jpe?g|gif|tiff?|webp|svg|dcm"
    "|wav|mp3|mp4|flac|ogg|avi|zip|gz|zst|bz2|xz|tar|fa|faa|fna|fasta|fastq|pdb|cif|npy|npz|pt|h5|py|js|java|cpp"
)
_WHOLE_RECORD_PATTERNS = {
    URLS: re.compile(r"(?i)([a-z][a-z0-9+]{1,9}://|www\.)\S+|([a-z0-9-]+\.)+(com|org|net|edu|gov|io)(/\S*)?"),
    FILE_NAMES: re.compile(rf"(?i)(\S+ ){{0,5}}\S+\.({_EXTENSIONS})|(~|\.\.?|[a-z]:)?([/\\][\w.-]+){{2,}}"),
    NUMBERS: re.compile(rf"{NUMBER.pattern}([eT][-+]?[\d:.+]+Z?)?|\[[-+\d.,e\s]+\]?"),
    IDS: re.compile(r"(?a)(?=.*\d)<?[\w:.|/@-]{1,128}>?|[\w.+-]+@[\w-]+\.[\w.]+"),
    BASE64: re.compile(r"(data:\S{,60},)?(?=.*\d)(?=.*[a-z])[A-Za-z\d+/]{128,}={,2}"),
}
_JSON_START = re.compile(r"""(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:|\[\s*"[^"\n]*"\s*(,\s*"|\]$)|\['[^'\n]*', '""")
_JSON_MEMBER = re.compile(r'"[^"\n]*"\s*:\s*["\[{\dtfn-]')
_JSON_FILLER = re.compile(r'[\[\]{},\s]+|"[^\n]*",')
_DOCUMENT_START = re.compile(r"(?i)<(!doctype|\?xml|(html|doc|mediawiki|page)[\s>])")
_TAG = re.compile(r"(?i)</[a-z][\w:-]*>|<[a-z][\w:-]*(\s[^<>=]*=[^<>]*|\s*/)>|<(html|head|body|div|p|br|li|td|tr)>")


def classify(records: Sequence[str]) -> str | None:
    """What most of the records are instead of text, or None. Empty ones do not count."""
    filled = [record.strip() for record in records if record.strip()]
    starts = [record[:_JUDGED_CHARACTERS] for record in filled]
    if not starts:
        return None
    if _are_json(starts):
        return JSON
    if _are_markup(starts):
        return MARKUP
    for kind, pattern in _WHOLE_RECORD_PATTERNS.items():
        if sum(1 for start in starts if pattern.fullmatch(start)) >= _MIN_SHARE * len(starts):
            return kind
    distinct = set(filled)
    if len(filled) >= _MIN_CONSTANT_RECORDS and len(distinct) == 1:
        return CONSTANT
    are_few = len(distinct) <= min(_MAX_LABELS, len(filled) // _MIN_RECORDS_PER_LABEL)
    if are_few and all(_LABEL.fullmatch(value) for value in distinct):
        return LABELS
    return None


def _are_json(records: list[str]) -> bool:
    """Whether they are JSON values, or the lines of an indented document."""
    values = sum(1 for record in records if _JSON_START.match(record))
    is_document = records[0] in ("[", "{", "[{")
    members = sum(1 for record in records if _JSON_MEMBER.match(record) or _JSON_FILLER.fullmatch(record))
    return values + (members if is_document else 0) >= _MIN_JSON_SHARE * len(records)


def _are_markup(records: list[str]) -> bool:
    """Whether they start as a marked-up document does, or many have tags at an end or all through."""
    if _DOCUMENT_START.match(records[0]):
        return True
    marked_up = 0
    for record in records:
        tags = list(_TAG.finditer(record))
        has_tag_at_an_end = bool(tags) and (tags[0].start() == 0 or tags[-1].end() == len(record))
        marked_up += has_tag_at_an_end or len(tags) >= 4
    return marked_up > _MIN_MARKUP_SHARE * len(records)
