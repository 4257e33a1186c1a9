import re
from html import unescape

import pytest

from mlm_tpu.tracking.jsonl import JsonlTracker, read_metrics
from mlm_tpu.tracking.printing import PrintingTracker
from mlm_tpu.tracking.report import render_report
from mlm_tpu.tracking.tracker import CompositeTracker
from tests.tracking.pages import charts, curves

OVERVIEW = {"steps": 2, "parameters": 9, "buckets": [4], "fill": 0.9, "input_lengths": [0, 1, 2], "account": []}


def legend(chart):
    return [unescape(label) for label in re.findall(r"</svg>([^<]*)</li>", chart)]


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
    legends = {title: legend(chart) for title, chart in charts(page).items()}
    assert legends["Loss"] == ["validation"]
    assert legends["Validation scores"] == ["spearman"]
    assert legends["Evaluations"] == ["_sts"]
    assert not any("norms" in title for title in legends)


def test_norms_have_a_line_per_layer_in_their_order_on_a_log_scale():
    lines = []
    for step in (1, 2, 3):
        norms = {f"grad_norm/{name}": 10.0**step for name in ("layers.10", "head", "layers.2")}
        norms |= {"grad_norm/frozen": 0.0, "grad_norm": 5.0, "weight_norm/<tokens>": 3.0}
        lines.append({"step": step, "split": "train", "loss": 2.0, "extra_loss": 0.5, **norms})

    drawn = charts(render_report("run", lines, None, [], ""))

    assert legend(drawn["Loss"]) == ["train", "extra_loss"]
    assert legend(drawn["Weight norms, log scale"]) == ["<tokens>"]
    assert legend(drawn["Gradient norms, log scale"]) == ["layers.2", "layers.10", "head"]
    first, second, third = (y for _, y in curves(drawn["Gradient norms, log scale"])[0])
    assert first - second == pytest.approx(second - third)
