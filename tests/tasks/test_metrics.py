"""Each score, against a case that is worked out by hand from its definition."""

import numpy as np
import pytest

from mlm_tpu.tasks import metrics


def test_f1_of_classes_is_the_mean_over_those_that_occur():
    scores = metrics.class_scores(np.array([0, 0, 0, 5]), np.array([0, 0, 5, 5]))
    assert scores == pytest.approx({"accuracy": 3 / 4, "f1": (4 / 5 + 2 / 3) / 2, "mcc": 2 / 12**0.5})


def test_with_several_labels_an_example_is_accurate_only_if_all_are():
    labels = np.array([[1, 1, 0], [1, 0, 0], [0, 0, 0]], bool)
    predictions = np.array([[1, 0, 0], [1, 0, 0], [0, 0, 0]], bool)
    scores = metrics.multi_label_scores(labels, predictions)
    assert scores == pytest.approx({"accuracy": 2 / 3, "f1": 1 / 2, "f1_micro": 4 / 5})


@pytest.mark.parametrize("predictions", [[1, 1, 1], [1, np.nan, 2]])
def test_constant_or_missing_numbers_have_no_correlation(predictions):
    assert metrics.number_scores([1, 2, 3], predictions) == {"spearman": None, "pearson": None}


def test_spearman_reads_only_the_order():
    assert metrics.number_scores([0, 1, 2], [0, 0.1, 2]) == pytest.approx({"spearman": 1, "pearson": 0.8874}, abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "predictions", "precision", "recall"),
    [
        ("B-a I-a O B-b", "B-a O O B-b", 1 / 2, 1 / 2),
        ("B-a B-a O B-b-c", "B-a I-a O I-b-c", 1 / 2, 1 / 3),
        ("B-a L-a U-a O", "B-a L-a O O", 1, 1 / 2),
        ("B_a I_a I_a X", "B_a I_a O X", 1 / 2, 1 / 2),
        ("B-a M-a E-a S-a", "B-a E-a O S-a", 1 / 2, 1 / 2),
        ("B I O B", "B I O O", 1, 1 / 2),
        ("H H E E B C", "H H E B B C", 2 / 4, 2 / 4),
        ("NOUN NOUN O VERB", "NOUN NOUN VERB VERB", 1 / 2, 1 / 2),
    ],
)
def test_an_entity_counts_only_with_its_type_and_both_ends(labels, predictions, precision, recall):
    tags = sorted({*labels.split(), *predictions.split()})
    expected, found = (np.array([tags.index(tag) for tag in text.split()]) for text in (labels, predictions))
    scores = metrics.tag_scores(tags, [expected], [found])
    assert (scores["precision"], scores["recall"]) == pytest.approx((precision, recall))
    assert scores["f1"] == pytest.approx(2 * precision * recall / (precision + recall))
    assert scores["accuracy"] == (expected == found).mean()


def test_a_text_is_held_against_its_best_reference():
    references = [["no", "the otter paints a comet"], ["one fox follows two moths"]]
    scores = metrics.text_scores(references, ["the  otter paints a comet", "one fox follows two otters"])
    assert scores["exact_match"] == 1 / 2
    assert (scores["rouge1"], scores["rouge2"]) == pytest.approx(((1 + 4 / 5) / 2, (1 + 3 / 4) / 2))
    assert scores["bleu"] == pytest.approx((9 / 10 * 7 / 8 * 5 / 6 * 3 / 4) ** (1 / 4))
