"""The tracker that prints a line for each step that is logged."""

from collections.abc import Mapping

from mlm_tpu import console

_TRAIN_FORMATS = {
    "loss": "loss {:.4f}",
    "generator_loss": "generator {:.4f}",
    "discriminator_loss": "discriminator {:.4f}",
    "extra_loss": "extra {:.4f}",
    "lr": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.0%}",
    "data_wait": "data wait {:.0%}",
}
_SCORE_FORMATS = {
    "accuracy": ".2%",
    "generator_accuracy": ".2%",
    "discriminator_accuracy": ".2%",
    "token_accuracy": ".2%",
    "exact_match": ".2%",
    "perplexity": ",.2f",
}


class PrintingTracker:
    def __init__(self, last_step: int) -> None:
        self._last_step = last_step

    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        if split != "train":
            console.say(f"step {step:,}  {split} {format_scores(metrics)}")
            return
        parts = [
            template.format(metrics[name]) for name, template in _TRAIN_FORMATS.items() if metrics.get(name) is not None
        ]
        if metrics["skipped_steps"]:
            parts.append(f"{metrics['skipped_steps']:,} non-finite step(s) skipped")
        if metrics.get("skipped_spikes"):
            parts.append(f"{metrics['skipped_spikes']:,} gradient spike(s) skipped")
        console.say(f"step {step:,} of {self._last_step:,}  {'  '.join(parts)}")

    def flush(self) -> None:
        """Nothing is buffered."""

    def close(self) -> None:
        """Nothing is open."""


def format_scores(scores: Mapping[str, float | None]) -> str:
    """The scores of a split or an evaluation, in one line. A source's loss stands under the source's name."""
    if scores.get("loss") is None and scores.get("score") is None:
        return "without a score"
    return "  ".join(
        format_score(name, value) for name, value in scores.items() if name != "targets" and value is not None
    )


def format_score(name: str, value: float) -> str:
    return f"{name.removeprefix('loss/')} {value:{_SCORE_FORMATS.get(name, '.4f')}}"
