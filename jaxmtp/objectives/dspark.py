"""The block drafter's loss, as a pure function of its rows and their teachers."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxmtp.config.model import Quantization
from jaxmtp.config.schema import Kernel, Objective
from jaxmtp.objectives.losses import create_loss_op

_DEPTH_DECAY = 4.0


class BlockPredictions(NamedTuple):
    """K rows in each of A blocks. r is the Markov head's rank, which may be 0."""

    teachers: Float[Array, "B A K D"]  # The trunk's hidden state for the same label.
    states: Float[Array, "B A K D+r"]  # Each row's hidden state, and then its Markov embedding.
    confidence_logits: Float[Array, "B A K"] | None
    labels: Int[Array, "B A K"]
    mask: Bool[Array, "B A K"]


def compute_dspark_loss(
    predictions: BlockPredictions,
    readout: Float[Array, "V D"],
    markov_readout: Float[Array, "V r"] | None,
    objective: Objective,
    counts: Int[Array, " K"],
    dtype: DTypeLike,
    kernel: Kernel = "xla",
    agreement: bool = False,
    quantization: Quantization = "none",
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """The mean over rows, weighted by exp(−k / 4), of

        0.1 CE(p, label) + 0.9 ‖p − q‖₁ + BCE(confidence, 1 − ½ sg ‖p − q‖₁),

    with the default weights, in which KL(q ‖ p) has none.
    p is the drafter's distribution and q the trunk's. `counts` has the
    global batch's rows per depth, and the other arguments are as in `mtp_loss`. The metrics are
    `confidence_loss`, and means per depth: `teacher_loss`, `depth_loss`, `tv` and perhaps `kl`.
    """
    teachers, states, confidence_logits, labels, mask = predictions
    batch_size, _, depth = mask.shape
    width = readout.shape[1]
    depth_weights = jnp.exp(-jnp.arange(depth) / _DEPTH_DECAY)
    if objective.depth_weights:
        depth_weights = jnp.array(objective.depth_weights)
    total_weight = (depth_weights * counts).sum()
    row_weights = mask * depth_weights / jnp.where(total_weight > 0, total_weight, 1)

    # W u + M₂ M₁[x] is one product of [u; M₁[x]] with [W, M₂], and the teacher is [z; 0].
    if markov_readout is not None:
        readout = jnp.concatenate([readout, markov_readout], axis=1)
    teachers = jnp.pad(teachers, [(0, 0)] * 3 + [(0, readout.shape[1] - width)])
    pairs = jnp.stack([teachers, states]).reshape(2, batch_size, -1, readout.shape[1])
    flat_weights = row_weights.reshape(1, batch_size, -1)
    weights = {
        "depth_loss": jnp.array([0, objective.cross_entropy_weight])[:, None, None] * flat_weights,
        "tv": 2 * objective.l1_weight * flat_weights,
    }
    if objective.kl_weight:
        weights["kl"] = objective.kl_weight * flat_weights
    loss_op = create_loss_op(
        objective, pairs.shape, len(readout), dtype, kernel, agreement, quantization
    )
    frozen_column_count = 0 if markov_readout is None else width
    loss_op = dataclasses.replace(loss_op, fixed_depths=1, frozen_column_count=frozen_column_count)
    flat_labels = jnp.where(mask, labels, 0).reshape(batch_size, -1)
    loss, flat_terms = loss_op(pairs, readout, flat_labels, weights)

    terms = {name: term[-1].reshape(mask.shape) for name, term in flat_terms.items()}
    terms["teacher_loss"] = flat_terms["depth_loss"][0].reshape(mask.shape)
    metrics = {
        name: (term * mask).sum((0, 1)) / jnp.maximum(counts, 1) for name, term in terms.items()
    }
    if confidence_logits is not None:
        errors = optax.sigmoid_binary_cross_entropy(confidence_logits, 1 - terms["tv"])
        metrics["confidence_loss"] = (row_weights * errors).sum()
        loss += objective.confidence_weight * metrics["confidence_loss"]
    return loss, metrics
