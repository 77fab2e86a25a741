"""The training objectives, as pure functions of states that are aligned by target.

`states[k, b, t]` predicts `labels[b, t]` at every depth k, so the teacher of `states[k]` is
`states[0]` and no shift is needed.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxmtp.config.model import Quantization
from jaxmtp.config.schema import Kernel, Objective, Schedule
from jaxmtp.errors import require
from jaxmtp.objectives import divergences
from jaxmtp.ops.linear_loss.api import (
    FusedLinearLoss,
    LogitsChunk,
    PerTokenLosses,
    get_operand_dtype,
)
from jaxmtp.ops.linear_loss.autotune import autotune_kernel
from jaxmtp.ops.linear_loss.vocabulary_axis import VocabularyAxis

type TermFn = Callable[[LogitsChunk, VocabularyAxis], Float[Array, "depths C"]]

_STANDARD_TERMS = ("ntp_loss", "depth_loss", "divergence", "z_loss", "kl", "tv")
IGNORED_LABEL = -100  # The convention of PyTorch and transformers.


def reroute(
    states: Float[Array, "K+1 *targets D"] | Sequence[Float[Array, "*targets D"]],
    scales: ArrayLike | Sequence[ArrayLike],
) -> Float[Array, "*targets D"]:
    """Soft-MTP: z_0 + Σ s_k (sg z_k − z_k), which replaces z_0 in the next-token loss.

    Its value is z_0. Its gradient subtracts s_k Wᵀ(q − y) from each head's cross-entropy gradient
    Wᵀ(p_k − y), which leaves Wᵀ(p_k − q), the gradient of KL(q ‖ p_k).

    The result is f32. Compute the heads' losses from f32 states too, so that the two gradients
    cancel before rounding.

    Args:
      states: z_0 to z_K, each depth's hidden state after its final norm, aligned by target.
      scales: s_k, the ratio of depth k's loss weight to depth 0's: a scalar, [K] or [K, *targets].
    """
    states = jnp.asarray(states, jnp.float32)
    scales = jnp.asarray(scales, jnp.float32)
    scales = scales.reshape(scales.shape + (1,) * (states.ndim - scales.ndim))
    return states[0] + jnp.sum(scales * (jax.lax.stop_gradient(states[1:]) - states[1:]), axis=0)


def mtp_loss(
    states: Float[Array, "K+1 B T D"] | Sequence[Float[Array, "B T D"]],
    readout: Float[Array, "V D"],
    labels: Int[Array, "B T"],
    mask: Bool[Array, "K+1 B T"],
    objective: Objective,
    *,
    counts: Int[Array, " K+1"] | None = None,
    progress: ArrayLike | None = None,
    agreement: bool = False,
    fixed_depths: int = 0,
    kernel: Kernel = "auto",
    chunk_size: int | None = None,
    quantization: Quantization = "none",
    float16_logits: bool = False,
    terms: Mapping[str, tuple[ArrayLike, TermFn]] | None = None,
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Computes the objective's loss, and non-differentiable metrics.

    Args:
      states: Each depth's hidden state after its final norm. Matmuls run in its dtype.
      readout: The projection from hidden states to logits.
      labels: The token that each position predicts. -100 is ignored at every depth, and masked
        labels may have any value.
      mask: The targets of each depth, from `depth_mask`.
      objective: The training objective.
      counts: The global batch's targets per depth, if this is a micro-batch. Their losses,
        gradients and metrics then sum to the global batch's.
      progress: The completed fraction of the run, for an objective with a schedule.
      agreement: Whether to measure `kl` and `tv`, [K], from depth 0 to each head.
      fixed_depths: The number of leading depths with frozen weights, which need no gradient.
      kernel: The backend of the fused loss.
      chunk_size: The number of targets whose logits are materialized at once.
      quantization: "fp8" runs the readout's three matmuls on FP8 operands.
      float16_logits: On a GPU, run bfloat16 states in float16, which halves the logits' traffic.
        It needs states and logits far below 65,504, as a normalized model's are.
      terms: Custom terms that run inside the fused loss, as `{name: (weight, function)}`. A
        function takes a `LogitsChunk` and a `VocabularyAxis`, and returns a value per target, as
        [K+1, C] or, for the heads only, [K, C]. The loss gains `weight` times each depth's mean.

    Returns:
      The loss, and the means `ntp_loss`, `depth_loss` ([K+1] cross-entropies) and, if the
      objective has them, `divergence` ([K]) and `z_loss` ([K+1]). Each of `terms` adds its own.
    """
    states = jnp.asarray(states)
    labels = jnp.asarray(labels)
    mask = jnp.asarray(mask, bool)
    require(objective.name != "dspark", "The dspark objective trains a block drafter, not heads.")
    _check_shapes(states, readout, labels, mask)
    mask &= _is_target(labels)
    counts = mask.sum((1, 2)) if counts is None else jnp.asarray(counts)
    mean_weights = mask / jnp.maximum(counts, 1)[:, None, None]
    terms = terms or {}
    if objective.name == "ntp" and not (agreement or terms):
        states = states[:1]
        mean_weights = mean_weights[:1]
    weights = _compute_term_weights(objective, mean_weights, progress)
    if objective.z_loss:  # Each depth's is in proportion to the weight of its other terms.
        divergence_weights = weights.get("divergence", 0 * mean_weights[1:])
        weights["z_loss"] = objective.z_loss * weights["depth_loss"].at[1:].add(divergence_weights)

    # float16 logits are centered, which a custom term may not be invariant to.
    dtype = get_operand_dtype(states.dtype) if float16_logits and not terms else states.dtype
    needs_raw_logits = bool(objective.z_loss or terms)
    has_extra_row = objective.name == "soft_mtp" and needs_raw_logits
    states = jnp.asarray(states, jnp.float32)
    if objective.name == "soft_mtp":
        head_weights = weights["depth_loss"][1:]
        ntp_weights = weights["depth_loss"][:1]
        residual_fractions = jnp.array(objective.residuals) * _evaluate_schedule(
            objective.residual_schedule, progress
        )
        scales = (
            (1 - residual_fractions[:, None, None])
            * head_weights
            / jnp.where(ntp_weights > 0, ntp_weights, jnp.inf)
        )
        # Only the cross-entropy may read the rerouted state. Other terms get a copy of depth 0.
        states = jnp.concatenate(
            [reroute(states, scales)[None], states[0 if has_extra_row else 1 :]]
        )
        fixed_depths = 0  # Depth 0's gradient is what cancels the heads' residuals.

    loss_op = create_loss_op(
        objective, states.shape, len(readout), dtype, kernel, agreement, quantization
    )
    functions = tuple((name, function) for name, (_, function) in terms.items())
    loss_op = dataclasses.replace(
        loss_op,
        terms_fn=_ObjectiveTerms(objective, agreement, functions, has_extra_row),
        chunk_size=chunk_size,
        fixed_depths=fixed_depths,
        centers_logits=not needs_raw_logits,
    )
    inputs = states, readout, jnp.where(mask.any(0), labels, 0)
    shapes = jax.eval_shape(loss_op, *inputs, {})[1] if terms else {}
    for name, (weight, _) in terms.items():
        term_weights = mean_weights[len(mean_weights) - len(shapes[name]) :]
        weights[name] = jnp.reshape(jnp.asarray(weight), (-1, 1, 1)) * term_weights
    loss, values = loss_op(*inputs, weights)

    # Terms between a head and its teacher have no row for depth 0.
    metrics = {
        name: jnp.sum(value * mean_weights[len(mean_weights) - len(value) :], axis=(1, 2))
        for name, value in values.items()
    }
    return loss, {"ntp_loss": metrics["depth_loss"][0], **metrics}


def linear_cross_entropy(
    states: Float[Array, "*targets D"],
    readout: Float[Array, "V D"],
    labels: Int[Array, "*targets"],
    weights: Float[Array, "*targets"] | None = None,
    *,
    kernel: Kernel = "auto",
    chunk_size: int | None = None,
) -> Float[Array, ""]:
    """Σ weights · CE(softmax(states @ readout.T), labels), without materializing all the logits.

    Args:
      states: The hidden states. Matmuls run in their dtype.
      readout: The projection from hidden states to logits.
      labels: The target tokens. -100 is ignored, as is any label whose weight is zero.
      weights: Each target's weight. The default gives the mean over the labels other than -100.
      kernel: The backend of the fused loss.
      chunk_size: The number of targets whose logits are materialized at once.
    """
    labels = jnp.asarray(labels)
    is_target = _is_target(labels)
    if weights is None:
        weights = is_target / jnp.maximum(is_target.sum(), 1)
    weights = jnp.asarray(weights)
    require(
        states.shape[:-1] == labels.shape == weights.shape,
        f"States {states.shape} need labels and weights of shape {states.shape[:-1]}, "
        f"not {labels.shape} and {weights.shape}.",
    )
    weights = jnp.where(is_target, weights, 0)
    batch_shape = (len(labels), -1)
    states = states.reshape(1, *batch_shape, states.shape[-1])
    loss_op = create_loss_op(Objective("ntp"), states.shape, len(readout), states.dtype, kernel)
    labels = jnp.where(weights != 0, labels, 0).reshape(batch_shape)
    terms = {"depth_loss": weights.reshape(1, *batch_shape).astype(jnp.float32)}
    return dataclasses.replace(loss_op, chunk_size=chunk_size)(states, readout, labels, terms)[0]


def create_loss_op(
    objective: Objective,
    states_shape: tuple[int, ...],
    vocab_size: int,
    dtype: DTypeLike,
    kernel: Kernel,
    agreement: bool = False,
    quantization: Quantization = "none",
) -> FusedLinearLoss:
    """The fused loss for the objective's terms, with `kernel="auto"` resolved."""
    dtype = get_operand_dtype(dtype) if kernel == "pallas_gpu" else jnp.dtype(dtype)
    loss_op = FusedLinearLoss(
        _ObjectiveTerms(objective, agreement), dtype, quantization=quantization
    )
    if kernel == "auto":
        return autotune_kernel(loss_op, states_shape, vocab_size)
    return dataclasses.replace(loss_op, kernel=kernel)


@dataclasses.dataclass(frozen=True)
class _ObjectiveTerms:
    """An objective's per-target terms. A dataclass, so equal objectives share a compilation."""

    objective: Objective
    agreement: bool
    custom_terms: tuple[tuple[str, TermFn], ...] = ()
    has_extra_row: bool = False  # Row 0 is the rerouted state, and row 1 is depth 0 again.

    def __call__(self, chunk: LogitsChunk, vocab_axis: VocabularyAxis) -> PerTokenLosses:
        terms = {"depth_loss": chunk.log_normalizer - chunk.label_logit}
        if self.has_extra_row:
            terms["depth_loss"] = jnp.delete(terms["depth_loss"], 1, axis=0)
            chunk = LogitsChunk(*(array[1:] for array in chunk))
        if self.objective.z_loss:
            terms["z_loss"] = chunk.log_normalizer**2
        if self.objective.has_distillation:
            terms["divergence"] = divergences.compute_distillation_loss(
                chunk, self.objective, vocab_axis
            )
        log_q, log_p = divergences.compute_log_probs(chunk)
        log_q = jax.lax.stop_gradient(log_q)
        is_dspark = self.objective.name == "dspark"
        if self.agreement or (is_dspark and self.objective.kl_weight):
            terms["kl"] = divergences.compute_kl(log_q, log_p, vocab_axis)
        if self.agreement or is_dspark:
            terms["tv"] = divergences.compute_total_variation(log_q, log_p, vocab_axis)
        depth_count, target_count = chunk.label_logit.shape
        for name, function in self.custom_terms:
            require(name not in _STANDARD_TERMS, f"The term name {name!r} is a standard metric's.")
            terms[name] = function(chunk, vocab_axis)
            shapes = [(depth_count, target_count), (depth_count - 1, target_count)]
            require(
                jnp.shape(terms[name]) in shapes,
                f"The term {name} has shape {jnp.shape(terms[name])}, not one of {shapes}.",
            )
        return terms


def _compute_term_weights(
    objective: Objective, mean_weights: Float[Array, "K+1 B T"], progress: ArrayLike | None
) -> PerTokenLosses:
    """The weight of each term of each target in the loss."""
    ntp_weights = mean_weights[:1]
    head_weights = mean_weights[1:]
    if objective.name == "ntp":
        return {"depth_loss": jnp.concatenate([ntp_weights, 0 * head_weights])}

    depth = len(head_weights)
    require(depth > 0, f"The {objective.name} objective needs a model with MTP heads.")
    objective.check_depth(depth)
    relative_weights = jnp.array(objective.depth_weights or (1.0,) * depth)
    schedule_factor = _evaluate_schedule(objective.weight_schedule, progress)
    depth_fractions = relative_weights / relative_weights.sum() * schedule_factor
    head_weights = head_weights * depth_fractions[:, None, None]
    cross_entropy_weight, divergence_weight = {
        "mtp": (objective.weight, 0),
        "soft_mtp": (objective.weight, 0),
        "kl_mtp": (0, objective.weight),
        "mtp_d": (depth * objective.alpha, depth * objective.beta),
    }[objective.name]
    weights = {"depth_loss": jnp.concatenate([ntp_weights, cross_entropy_weight * head_weights])}
    if objective.has_distillation:
        weights["divergence"] = divergence_weight * head_weights
    return weights


def _is_target(labels: Int[Array, "*targets"]) -> Bool[Array, "*targets"]:
    return labels.astype(jnp.int32) != IGNORED_LABEL  # As a uint8, -100 would equal 156.


def _evaluate_schedule(schedule: Schedule, progress: ArrayLike | None) -> ArrayLike:
    if not schedule:
        return 1.0
    require(progress is not None, "This objective has a schedule: pass progress=, from 0 to 1.")
    knot_progress, knot_factors = jnp.array(schedule, jnp.float32).T
    return jnp.interp(jnp.asarray(progress), knot_progress, knot_factors)


def _check_shapes(states: Array, readout: Array, labels: Array, mask: Array) -> None:
    require(
        states.ndim == 4
        and readout.shape[1:] == states.shape[3:]
        and labels.shape == states.shape[1:3]
        and mask.shape == states.shape[:3],
        "Expected states [K+1, B, T, D], readout [V, D], labels [B, T] and mask [K+1, B, T], "
        f"but got {states.shape}, {readout.shape}, {labels.shape} and {mask.shape}.",
    )
