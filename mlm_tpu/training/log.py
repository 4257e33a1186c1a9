"""What is said and recorded as training goes."""

from mlm_tpu import console
from mlm_tpu.tracking.jsonl import Metrics
from mlm_tpu.training.checkpoints import Position
from mlm_tpu.training.evaluation import Score

_SHOWN = {
    "loss": "loss {:.4f}",
    "lr": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.0%}",
    "data_wait": "data wait {:.0%}",
}


class Log:
    """Every host prints. Only the first has `metrics`."""

    def __init__(self, metrics: Metrics | None, position: Position, last_step: int) -> None:
        self._metrics, self._position, self._last_step = metrics, position, last_step

    def train(self, figures: dict[str, float]) -> None:
        step, tokens, skipped = self._position.step, self._position.tokens, self._position.skipped_steps
        self._record(step, "train", figures | {"tokens": tokens, "skipped_steps": skipped})
        console.say(
            f"step {step:,} of {self._last_step:,}  "
            + "  ".join(form.format(figures[name]) for name, form in _SHOWN.items() if name in figures)
            + (f"  {skipped:,} non-finite step(s) skipped" if skipped else "")
        )

    def score(self, step: int, split: str, score: Score) -> None:
        self._record(step, split, score.figures())
        console.say(f"step {step:,}  {split} {score}")

    def flush(self) -> None:
        if self._metrics:
            self._metrics.flush()

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()

    def _record(self, step: int, split: str, figures: dict[str, float]) -> None:
        if self._metrics:
            self._metrics.record(step, split, figures)
