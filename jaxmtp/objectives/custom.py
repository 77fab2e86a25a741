"""Calls `objective.loss_fn` in place of `mtp_loss`, and checks its result."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmtp.config.schema import Objective
from jaxmtp.config.user_code import import_reference, select_keywords
from jaxmtp.errors import require
from jaxmtp.objectives.losses import mtp_loss

# The keys that training itself logs.
_RESERVED_METRICS = (
    *("loss", "step", "time", "tokens_seen", "tokens_per_s", "mfu", "peak_memory_bytes"),
    *("data_wait_s", "gradient_norm", "learning_rate", "skipped", "bits_per_byte"),
    *("balance_loss", "loads", "peak_expert_load", "idle_experts"),
)


def compute_objective_loss(
    states: Float[Array, "K+1 B T D"],
    readout: Float[Array, "V D"],
    labels: Int[Array, "B T"],
    mask: Bool[Array, "K+1 B T"],
    objective: Objective,
    custom: Mapping[str, Any],
    is_validation: bool,
    **options: Any,
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """`options` are the keywords of `mtp_loss`. The results of micro-batches are summed."""
    arguments = states, readout, labels, mask, objective
    if not objective.loss_fn:
        return mtp_loss(*arguments, **options)

    # The function returns a micro-batch's mean, whether it divides by `counts` or by its own
    # count. Weighting it here keeps both correct.
    counts = mask.sum((1, 2)) if options["counts"] is None else options["counts"]
    fraction = mask[0].sum() / jnp.maximum(counts[0], 1)
    loss_fn = import_reference(objective.loss_fn, "objective.loss_fn")
    keywords = select_keywords(loss_fn, options | {"counts": fraction * counts}, {"custom": custom})
    # Without targets, a plain mean has NaN gradients, which this drops.
    guarded = (jnp.where(fraction > 0, x, jax.lax.stop_gradient(x)) for x in (states, readout))
    result = _check_result(loss_fn(*guarded, labels, mask, objective, **keywords), len(states) - 1)
    loss, metrics = jax.tree.map(lambda x: jnp.where(fraction > 0, fraction * x, 0), result)

    # Validation's standard metrics never depend on the function, so that runs are comparable.
    if is_validation or not {"ntp_loss", "depth_loss"} <= metrics.keys():
        detached = jax.lax.stop_gradient((states, readout))
        metrics |= mtp_loss(*detached, labels, mask, objective, **options)[1]
    return loss, metrics


def _check_result(result: Any, depth: int) -> tuple[Array, dict[str, Array]]:
    require(
        isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping),
        f"It must return (loss, metrics) with a dict of metrics, not a {type(result).__name__}.",
    )
    loss, metrics = result
    require(
        jnp.shape(loss) == () and jnp.issubdtype(jnp.result_type(loss), jnp.floating),
        f"Its loss must be a float scalar, not {jnp.result_type(loss)}{list(jnp.shape(loss))}.",
    )
    for name, value in metrics.items():
        require(
            isinstance(name, str) and name not in _RESERVED_METRICS,
            f"Its metric's name {name!r} is not a string, or is one that training logs.",
        )
        standard_shapes: dict[str, list[tuple[int, ...]]] = {
            "ntp_loss": [()],
            "depth_loss": [(depth + 1,)],
        }
        shapes = standard_shapes.get(name, [(), (depth,), (depth + 1,)])
        require(
            jnp.shape(value) in shapes,
            f"Its metric {name} has shape {jnp.shape(value)}, and must have one of {shapes}.",
        )
    metrics = {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}
    return jnp.asarray(loss, jnp.float32), metrics
