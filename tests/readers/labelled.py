"""Reading labelled files in tests."""

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.rows import read_rows


def rows_and_counts(*paths, **options):
    corpus = Corpus("data.train", list(paths), ReadingOptions(**options))
    context = ReadContext(corpus.options)
    return list(read_rows(corpus, context)), context.counts


def rows_of(*paths, **options):
    return rows_and_counts(*paths, **options)[0]


def examples(*paths, **options):
    return [(row.text, row.label) for row in rows_of(*paths, **options)]
