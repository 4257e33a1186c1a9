"""The scores of predictions, by the field's libraries. Each is at most 1, and higher is better.

The libraries are imported where they are used, since each takes a second.
"""

import re
import warnings
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

Scores = dict[str, float | None]

CLASS_METRICS = ("accuracy", "f1", "mcc")
MULTI_LABEL_METRICS = ("accuracy", "f1", "f1_micro")
NUMBER_METRICS = ("spearman", "pearson")
TAG_METRICS = ("f1", "precision", "recall", "accuracy")
_ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")
TEXT_METRICS = ("exact_match", *_ROUGE_TYPES, "bleu")
ALL_METRICS = tuple(dict.fromkeys(CLASS_METRICS + MULTI_LABEL_METRICS + TAG_METRICS + NUMBER_METRICS + TEXT_METRICS))

_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "M": "I", "L": "E", "U": "S"}  # BMES and BILOU, as IOBES
_PREFIXED_TAG = re.compile(rf"(?P<prefix>[{''.join(_PREFIXES)}])[-_](?P<type>.+)")


def class_scores(labels: np.ndarray, predictions: np.ndarray) -> Scores:
    """Of class ids, [examples]. F1 is the macro average over the classes that occur in either."""
    from sklearn import metrics

    with warnings.catch_warnings(action="ignore"):  # of a split with one class, or with nearly as many as examples
        return {
            "accuracy": float(metrics.accuracy_score(labels, predictions)),
            "f1": float(metrics.f1_score(labels, predictions, average="macro", zero_division=0)),
            "mcc": float(metrics.matthews_corrcoef(labels, predictions)),
        }


def multi_label_scores(labels: np.ndarray, predictions: np.ndarray) -> Scores:
    """Of booleans, [examples, classes]. An example is accurate only if all its labels are."""
    from sklearn import metrics

    occurring = np.flatnonzero((labels | predictions).any(axis=0))
    macro_f1 = metrics.f1_score(labels, predictions, average=None, zero_division=0)[occurring]
    return {
        "accuracy": float(metrics.accuracy_score(labels, predictions)),
        "f1": float(macro_f1.mean()) if len(occurring) else None,
        "f1_micro": float(metrics.f1_score(labels, predictions, average="micro", zero_division=0)),
    }


def number_scores(labels: ArrayLike, predictions: ArrayLike) -> Scores:
    """Correlations. They are None where either side is constant."""
    from scipy import stats

    if not (np.ptp(labels) > 0 and np.ptp(predictions) > 0):
        return dict.fromkeys(NUMBER_METRICS)
    return {
        "spearman": float(stats.spearmanr(labels, predictions).statistic),
        "pearson": float(stats.pearsonr(labels, predictions).statistic),
    }


def tag_scores(tags: Sequence[str], labels: Sequence[np.ndarray], predictions: Sequence[np.ndarray]) -> Scores:
    """Of each sentence's indices into `tags`. Entities count as in CoNLL's script, and accuracy is of words."""
    from seqeval import metrics

    spellings = _as_entity_tags(tags)
    expected = [[spellings[tag] for tag in sentence] for sentence in labels]
    found = [[spellings[tag] for tag in sentence] for sentence in predictions]
    return {
        "f1": float(metrics.f1_score(expected, found, zero_division=0)),
        "precision": float(metrics.precision_score(expected, found, zero_division=0)),
        "recall": float(metrics.recall_score(expected, found, zero_division=0)),
        "accuracy": float(metrics.accuracy_score(expected, found)),
    }


def text_scores(references: Sequence[Sequence[str]], predictions: Sequence[str]) -> Scores:
    """Each example has one reference or more. Exact match and ROUGE take its best, and BLEU is of the whole corpus."""
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics import BLEU

    examples = list(zip(references, predictions, strict=True))
    scorer = RougeScorer(_ROUGE_TYPES, use_stemmer=True)
    rouge = [scorer.score_multi(targets, prediction) for targets, prediction in examples]
    bleu = BLEU(force=True).corpus_score(predictions, list(zip_longest(*references)))
    return {
        "exact_match": fmean(prediction.split() in map(str.split, targets) for targets, prediction in examples),
        **{name: fmean(scores[name].fmeasure for scores in rouge) for name in _ROUGE_TYPES},
        "bleu": min(bleu.score / 100, 1.0),
    }


def _as_entity_tags(tags: Sequence[str]) -> list[str]:
    """The tags as seqeval reads them. Of a tag without a prefix, such as H for a helix, a run is an entity."""
    if set(tags) <= set("BIO"):
        return list(tags)
    spellings = []
    for tag in tags:
        match = _PREFIXED_TAG.fullmatch(tag)
        if match:
            spellings.append(f"{_PREFIXES[match['prefix']]}-{match['type']}")
        else:
            spellings.append(tag if tag == "O" else f"I-{tag}")
    return spellings
