import re

from mlm_tpu.tracking.jsonl import JsonlTracker, read_metrics
from mlm_tpu.tracking.printing import PrintingTracker
from mlm_tpu.tracking.report import render_report
from mlm_tpu.tracking.tracker import CompositeTracker

OVERVIEW = {"steps": 2, "parameters": 9, "buckets": [4], "fill": 0.9, "input_lengths": [0, 1, 2], "account": []}


def test_a_fine_tuning_runs_scores_and_evaluations_are_printed_charted_and_in_the_headline(tmp_path, capsys):
    tracker = CompositeTracker([JsonlTracker(tmp_path / "metrics.jsonl", 0), PrintingTracker(2)])
    for step in (1, 2):
        tracker.log(step, "validation", {"loss": 7.0, "mse": 7.0, "spearman": step / 4, "pearson": None})
        tracker.log(step, "_sts", {"score": step / 8})
        tracker.log(step, "flat", {"score": None})
    assert capsys.readouterr().err.splitlines()[-2:] == ["step 2  _sts score 0.2500", "step 2  flat without a score"]

    page = render_report("run", read_metrics(tmp_path / "metrics.jsonl"), OVERVIEW | {"unigram_entropy": None}, [], "")

    headline = "validation loss 7.0000, spearman 0.5000 and mse 7.0000. At step 2, _sts score 0.2500. At step 2, flat "
    assert headline + "without a score." in page
    chart_texts = set(re.findall(r"<text[^>]*>([^<]*)<", page))
    assert {"Loss", "Validation scores", "spearman", "Evaluations", "_sts"} <= chart_texts
    assert chart_texts.isdisjoint({"unigram entropy", "pearson", "mse", "flat"})
