"""Reading a bounded amount of text from all over a large corpus, to train a tokenizer on."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import accumulate, pairwise

from mlm_tpu.console import ProgressBar
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.pieces import Piece, cut_file, read_piece


def read_excerpts(corpus: Corpus, characters: int, places: int, bar: ProgressBar) -> Iterator[str]:
    """About `characters` of records, after data.transform, from so many evenly spaced places in the corpus's bytes.

    A place moves back to the start of its piece, so a file that cannot be cut gives only its beginning.
    """
    total_bytes = sum(corpus.sizes)
    offsets = [total_bytes * place // places for place in range(places)]
    pieces = _pieces(corpus, offsets)
    places_by_piece = _count_offsets(offsets, [piece.size for piece in pieces])

    is_empty = True
    for first, stop in pairwise([*places_by_piece, len(pieces)]):
        wanted = characters * places_by_piece[first] // places
        with closing(_texts(corpus, pieces[first:stop])) as texts:
            for text in texts:
                is_empty = False
                yield text
                wanted -= len(text)
                if wanted <= 0:
                    break
        bar.done += sum(piece.size for piece in pieces[first:stop])
    corpus.require_unchanged()
    if is_empty:
        yield from corpus.records()  # It raises the error that says why there is no text.


def _pieces(corpus: Corpus, offsets: list[int]) -> list[Piece]:
    """The whole corpus. Only the files that hold an offset are cut, since cutting may open a file."""
    chosen = _count_offsets(offsets, corpus.sizes)
    pieces = []
    for index, (file, size) in enumerate(zip(corpus.files, corpus.sizes, strict=True)):
        pieces += cut_file(corpus, file) if index in chosen else [Piece(file, 0, size)]
    return pieces


def _count_offsets(offsets: list[int], sizes: list[int]) -> Counter[int]:
    """How many of the ascending offsets fall into each of these consecutive ranges, by its index."""
    ends = list(accumulate(sizes))
    return Counter(bisect_right(ends, offset) for offset in offsets)


def _texts(corpus: Corpus, pieces: list[Piece]) -> Generator[str, None, None]:
    context = ReadContext(corpus.options)
    for piece in pieces:
        for chunk in read_piece(corpus, piece, context):
            if not isinstance(chunk.records, list):  # token ids
                return
            for text, place in zip(chunk.records, chunk.places, strict=True):
                transformed = corpus.apply_transform(RawRecord(text, place), context)
                if transformed:
                    yield transformed
