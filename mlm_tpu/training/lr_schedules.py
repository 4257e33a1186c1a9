"""Learning-rate schedules."""

import jax.numpy as jnp
import optax

from mlm_tpu.config.schema import OptimizerConfig

_WSD_DECAY_SHARE = 0.2


def learning_rate(settings: OptimizerConfig) -> optax.Schedule:
    """From the number of steps done to the next step's rate. Neither the first step nor the last has a rate of 0."""
    peak, end, warmup = settings.lr, settings.end_lr, settings.warmup_steps or 0
    span = max((settings.decay_steps or 0) - warmup, 1)
    cooling = max(round(span * _WSD_DECAY_SHARE), 1)
    decay = {
        "constant": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, end, span),
        "polynomial": optax.polynomial_schedule(peak, end, settings.power, span),
        "cosine": optax.cosine_decay_schedule(peak, span, alpha=end / peak if peak else 0.0),
        "rsqrt": lambda done: peak * jnp.sqrt(max(warmup, 1) / (warmup + 1 + jnp.maximum(done, 0))),
        "wsd": optax.linear_schedule(peak, end, cooling, transition_begin=span - cooling),
    }[settings.schedule]
    return optax.join_schedules([lambda done: peak * (done + 1) / max(warmup, 1), decay], [warmup])
