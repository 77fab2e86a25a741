"""SwiGLU and its gradient, as elementwise float32 code that XLA and the kernels share.

The gradient is a function of the gate and the output. The down projection saves that output
anyway, so the up projection is neither stored nor recomputed.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

type Values = Float[Array, "*shape"]

# Smaller gates count as this value, so that the output still determines `up`.
_MIN_GATE = 2.0**-40


def activate(gate: Values, up: Values) -> Values:
    """silu(gate) · up."""
    gate = _avoid_zero(gate)
    return gate * jax.lax.logistic(gate) * up


def differentiate(gate: Values, hidden: Values, d_hidden: Values) -> tuple[Values, Values]:
    """The gradients of `gate` and `up`, where `hidden` is `activate(gate, up)`.

    ∂ hidden / ∂ gate = hidden · (1 / gate + 1 − σ(gate)).
    """
    gate = _avoid_zero(gate)
    sigmoid = jax.lax.logistic(gate)
    return d_hidden * (hidden * (1 / gate + (1 - sigmoid))), d_hidden * (gate * sigmoid)


def _avoid_zero(gate: Values) -> Values:
    return jnp.where(jnp.abs(gate) < _MIN_GATE, _MIN_GATE, gate)
