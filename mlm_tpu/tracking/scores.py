"""What the pages know of a score by its name. The heads know it too, but importing them would import JAX."""

from mlm_tpu.tasks.metrics import ALL_METRICS

# Those that are at most 1, and so share an axis.
VALIDATION_SCORES = ("token_accuracy", "generator_accuracy", "discriminator_accuracy", *ALL_METRICS)
_HIGHER_IS_BETTER = (*VALIDATION_SCORES, "discriminator_precision", "discriminator_recall", "score")
_LOWER_IS_BETTER = ("loss", "generator_loss", "discriminator_loss", "perplexity", "mse")


def best_value(name: str, values: list[float]) -> float | None:
    """None if it is not known which direction is better."""
    if name in _HIGHER_IS_BETTER:
        return max(values)
    if name in _LOWER_IS_BETTER or name.startswith("loss/"):  # a source's loss
        return min(values)
    return None
