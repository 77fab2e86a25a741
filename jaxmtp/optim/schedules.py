"""Learning rate schedules."""

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxmtp.config.schema import Config


def compute_learning_rate(config: Config, step: ArrayLike) -> Float[Array, ""]:
    """The learning rate at the zero-based `step`: a linear warmup, a constant, and a decay."""
    optimizer = config.optimizer
    peak = optimizer.learning_rate
    final_fraction = min(optimizer.final_learning_rate / peak, 1) if peak else 0
    warmup_steps = _count_steps(optimizer.warmup, config.steps)
    decay_start = warmup_steps
    if optimizer.schedule == "wsd":
        decay_start = max(warmup_steps, config.steps - _count_steps(optimizer.decay, config.steps))
    decay_steps = max(1, config.steps - decay_start)
    # Warmup starts above zero, so that the first update is nonzero.
    warmup = optax.linear_schedule(peak / max(1, warmup_steps), peak, max(1, warmup_steps - 1))
    constant = optax.constant_schedule(peak)
    linear = optax.linear_schedule(peak, final_fraction * peak, decay_steps)
    cosine = optax.cosine_decay_schedule(peak, decay_steps, final_fraction)
    decay = {"cosine": cosine, "constant": constant}.get(optimizer.schedule, linear)
    schedule = optax.join_schedules([warmup, constant, decay], [warmup_steps, decay_start])
    return jnp.asarray(schedule(step), jnp.float32)


def _count_steps(length: float, total_steps: int) -> int:
    return round(length * total_steps if length < 1 else length)
