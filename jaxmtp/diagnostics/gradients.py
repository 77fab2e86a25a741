"""Decomposes the MTP loss's gradient with respect to the trunk into g_KL and g_res, by depth.

Wᵀ(p_k − y) = Wᵀ(p_k − q) + Wᵀ(q − y). Soft-MTP retains only the first term. All gradients
use λ = 1, regardless of the training objective.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmtp.config.schema import Objective
from jaxmtp.data.batches import Batch
from jaxmtp.diagnostics import moments
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.drafters.network import run_trunk
from jaxmtp.language_model import Model, Params
from jaxmtp.model.layers import apply_final_norm
from jaxmtp.model.masks import depth_mask
from jaxmtp.model.weights import WeightFormat, convert_params
from jaxmtp.objectives.losses import mtp_loss
from jaxmtp.platforms import hardware

COMPONENTS = ("kl", "res")
_TRUNK = ("blocks", "final_norm")


class GradientComponents(NamedTuple):
    """C = 1 + 2K gradients: the next-token loss's, then g_KL by depth, then g_res by depth."""

    hidden: Float[Array, "B T D"]  # The trunk's hidden state, before its final norm.
    teacher: Float[Array, "1 B T D"]
    param_grads: Float[Array, "C P"]  # Sketches.
    hidden_grads: Float[Array, "C B T D"]


def get_component_coefficients(depth: int) -> dict[str, Float[np.ndarray, "K+1 C"]]:
    """The coefficients that sum the C gradients to each component: in total, then by depth."""
    one_hots = np.eye(1 + 2 * depth)[1:].reshape(2, depth, -1)
    return {name: np.vstack([p.sum(0), p]) for name, p in zip(COMPONENTS, one_hots, strict=True)}


def decompose_gradient(model: Model, batch: Batch) -> GradientComponents:
    """Runs one forward pass, and one backward pass per gradient."""
    config = model.config
    depth = model.config.mtp.depth

    def run_forward(trunk: Params, perturbation: Array) -> tuple[Array, Array]:
        weight_format = WeightFormat.from_config(config)
        weights = convert_params(config, weight_format, model.params | trunk)
        output = run_trunk(
            config, weight_format, weights, batch.inputs, batch.segment_ids, perturbation
        )
        states = create_drafter(config).compute_states(weights, output)
        return states.astype(jnp.float32), output.hidden

    perturbation = jnp.zeros(
        (*batch.inputs.shape, config.width), hardware.resolve_compute_dtype(config.dtype)
    )
    trunk = {part: model.params[part] for part in _TRUNK}
    states, pullback, hidden = jax.vjp(run_forward, trunk, perturbation, has_aux=True)

    mtp_grads, soft_mtp_grads = (
        jax.grad(_compute_loss)(states, model, batch, name) for name in ("mtp", "soft_mtp")
    )
    cotangents = jnp.concatenate([soft_mtp_grads, (mtp_grads - soft_mtp_grads)[1:]])

    def backpropagate(cotangent_and_depth: tuple[Array, Array]) -> tuple[Array, Array]:
        cotangent, k = cotangent_and_depth
        param_grads, hidden_grads = pullback(jnp.zeros_like(states).at[k].set(cotangent))
        return moments.sketch_gradient(param_grads), hidden_grads.astype(jnp.float32)

    depths = jnp.array([0, *range(1, depth + 1), *range(1, depth + 1)])
    gradients = jax.lax.map(backpropagate, (cotangents, depths))
    return GradientComponents(hidden.astype(jnp.float32), states[:1], *gradients)


def run_step_probe(
    model: Model, batch: Batch, components: GradientComponents, step: float
) -> Float[Array, "2 K+1"]:
    """The change in next-token loss after a descent step of the trunk's state along each component.

    Each update has norm `step` times the norm of the batch's hidden states.
    """

    def compute_loss_after_step(coefficients: Array) -> Array:
        cotangent = jnp.tensordot(coefficients, components.hidden_grads, 1, precision="highest")
        step_size = step * jnp.linalg.norm(components.hidden) / (jnp.linalg.norm(cotangent) + 1e-30)
        states = apply_final_norm(
            model.config, model.params["final_norm"], components.hidden - step_size * cotangent
        )
        return _compute_loss(states[0][None], model, batch, "ntp")

    directions = np.concatenate(list(get_component_coefficients(model.config.mtp.depth).values()))
    losses = jax.lax.map(
        compute_loss_after_step, jnp.pad(jnp.array(directions, jnp.float32), ((1, 0), (0, 0)))
    )
    return (losses[1:] - losses[0]).reshape(len(COMPONENTS), -1)


def _compute_loss(
    states: Float[Array, "G B T D"], model: Model, batch: Batch, objective_name: Any
) -> Array:
    mask = depth_mask(batch.loss_mask, len(states) - 1, batch.segment_ids)
    return mtp_loss(
        states, model.readout, batch.labels, mask, Objective(objective_name), kernel="xla"
    )[0]
