"""The per-shard computation of the fused loss: a loop over chunks of targets."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxmtp.ops import operands
from jaxmtp.ops.linear_loss.vocabulary_axis import VocabularyAxis
from jaxmtp.ops.operands import FP8_FORWARD, FP8_GRADIENT, Operand

# A logit's gradient divided by its target's total weight: at most 1 for cross-entropy and KL, and
# a log ratio of probabilities for reverse KL. Larger values saturate.
_MAX_RELATIVE_GRADIENT = 64


class LogitsChunk(NamedTuple):
    """Logits, their log-sum-exp and the label's logit for C targets at each of G depths.

    With `centers_logits`, each row may be shifted by a constant, which changes no softmax.
    """

    logits: Float[Array, "G C V"]
    log_normalizer: Float[Array, "G C"]
    label_logit: Float[Array, "G C"]


# Named per-target quantities. Each has the targets on its trailing axes, after one free axis.
type PerTokenLosses = dict[str, Float[Array, "rows ..."]]
type PerTokenLossFn = Callable[[LogitsChunk, VocabularyAxis], PerTokenLosses]


class Gradients(NamedTuple):
    """Each is None if it was not requested."""

    states: PyTree[Float[Array, "G B T D"]]
    readout: PyTree[Float[Array, "V D"]]


@dataclasses.dataclass(frozen=True)
class ChunkLoop:
    terms_fn: PerTokenLossFn
    vocab_axis: VocabularyAxis
    max_chunk_size: int  # In targets.
    needs_gradient: tuple[bool, bool]  # For the states, and for the readout.
    fixed_depths: int
    frozen_column_count: int
    fp8: bool

    def __call__(
        self,
        states: Float[Array, "G B T D"],
        readout: Float[Array, "V D"],
        labels: Int[Array, "B T"],
        weights: PerTokenLosses,
    ) -> tuple[PerTokenLosses, Gradients]:
        backend = self.vocab_axis.backend
        vocab_size, width = readout.shape
        chunk_count = -(-labels.size // self.max_chunk_size)
        chunk_size = -(-labels.size // (chunk_count * backend.row_tile)) * backend.row_tile

        def split_chunks(array: Array) -> Array:
            """[G, B, T, ...] -> [chunk_count, G, chunk_size, ...]. Padding has zero weight."""
            flat = _pad_to_multiple(
                array.reshape(len(array), labels.size, *array.shape[3:]),
                1,
                chunk_count * chunk_size,
            )
            return flat.reshape(len(array), chunk_count, chunk_size, *array.shape[3:]).swapaxes(
                0, 1
            )

        def join_chunks(chunks: Array) -> Array:
            leading = chunks.shape[1]
            trailing = chunks.shape[3:]
            flat = chunks.swapaxes(0, 1).reshape(leading, chunk_count * chunk_size, *trailing)
            return flat[:, : labels.size].reshape(leading, *labels.shape, *trailing)

        # Each label's column in this device's shard of the vocabulary, or -1.
        is_valid = (labels >= 0) & (labels < self.vocab_axis.size)
        mesh_axes = self.vocab_axis.mesh_axes
        columns = labels - (jax.lax.axis_index(mesh_axes) * vocab_size if mesh_axes else 0)
        columns = jnp.where((columns >= 0) & (columns < vocab_size), columns, -1)

        padded_readout = _pad_to_multiple(
            _pad_to_multiple(readout, 1, backend.width_tile), 0, backend.vocab_tile
        )
        readout_operand = self._to_operand(padded_readout)
        gradient_dtype = FP8_GRADIENT if self.fp8 else states.dtype
        gradient_scale = _compute_gradient_scale(weights, gradient_dtype)

        def run_chunk(readout_gradient: Array | None, chunk: Any) -> tuple[Array | None, Any]:
            states, (columns,), (is_valid,), weights = chunk
            rows = self._to_operand(states.reshape(-1, states.shape[-1]))
            logits, log_normalizer = backend.project_logits(rows, readout_operand, vocab_size)
            logits_chunk = _make_logits_chunk(
                logits, log_normalizer, columns, is_valid, self.vocab_axis
            )
            terms, d_logits, d_label_logit = self._compute_grads(logits_chunk, columns, weights)
            cotangent = _round_gradient(d_logits, gradient_dtype, gradient_scale)
            label_error = None
            if self.fp8:
                assert gradient_scale is not None
                rounded = _take_labels(cotangent.get_values().reshape(d_logits.shape), columns)
                label_error = d_label_logit - gradient_scale * rounded.astype(jnp.float32)
            state_gradient = None
            frozen_row_count = self.fixed_depths * chunk_size
            trainable_cotangent = Operand(cotangent.get_values()[frozen_row_count:])
            if self.needs_gradient[0]:
                d_states = operands.matmul(trainable_cotangent, readout_operand, jnp.float32)
                state_gradient = jnp.pad(d_states, ((frozen_row_count, 0), (0, 0))).reshape(
                    states.shape
                )
            if readout_gradient is not None:
                if self.frozen_column_count:
                    cotangent = _round_gradient(
                        d_logits[self.fixed_depths :], gradient_dtype, gradient_scale
                    )
                    trainable = states[self.fixed_depths :, :, self.frozen_column_count :]
                    rows = self._to_operand(trainable.reshape(-1, trainable.shape[-1]))
                readout_gradient += operands.contract_rows(cotangent, rows, jnp.float32)
            return readout_gradient, (terms, state_gradient, label_error)

        chunks = (
            _pad_to_multiple(states, 3, backend.width_tile),
            columns[None],
            is_valid[None],
            weights,
        )
        gradient_shape = len(padded_readout), padded_readout.shape[1] - self.frozen_column_count
        readout_gradient, outputs = jax.lax.scan(
            run_chunk,
            jnp.zeros(gradient_shape, jnp.float32) if self.needs_gradient[1] else None,
            jax.tree.map(split_chunks, chunks),
        )
        if readout_gradient is not None and self.frozen_column_count:
            readout_gradient = jnp.pad(readout_gradient, ((0, 0), (self.frozen_column_count, 0)))
        terms, state_gradient, label_error = jax.tree.map(join_chunks, outputs)
        gradients = Gradients(
            None if state_gradient is None else state_gradient[..., :width],
            None if readout_gradient is None else readout_gradient[:vocab_size, :width],
        )
        if gradient_scale is not None:
            gradients = jax.tree.map(lambda gradient: gradient * gradient_scale, gradients)
        if label_error is not None:
            gradients = self._add_label_error(gradients, label_error, states, readout, columns)
        return terms, gradients

    def _to_operand(self, matrix: Float[Array, "rows D"]) -> Operand:
        return operands.quantize(matrix, FP8_FORWARD) if self.fp8 else Operand(matrix)

    def _compute_grads(
        self, logits_chunk: LogitsChunk, columns: Int[Array, " C"], weights: PerTokenLosses
    ) -> tuple[PerTokenLosses, Float[Array, "G C V"], Float[Array, "G C"]]:
        """Returns the terms, the gradient with respect to the logits, and its label entries."""
        mesh_axes = self.vocab_axis.mesh_axes

        def compute_loss(logits_chunk: LogitsChunk) -> tuple[Array, PerTokenLosses]:
            terms = self.terms_fn(logits_chunk, self.vocab_axis)
            # Every shard of the vocabulary has a copy of the loss, and autodiff sums the copies.
            return compute_weighted_sum(terms, weights) / jax.lax.psum(1, mesh_axes), terms

        grads, terms = jax.grad(compute_loss, has_aux=True)(logits_chunk)
        grads = LogitsChunk(grads.logits, *jax.lax.psum(grads[1:], mesh_axes))
        # Applies the chain rule through the other two fields manually, so it fuses into one pass.
        probs = jnp.exp(logits_chunk.logits - logits_chunk.log_normalizer[..., None])
        is_label = jnp.arange(logits_chunk.logits.shape[-1]) == columns[:, None]
        d_logits_from_label = jnp.where(is_label, grads.label_logit[..., None], 0)
        d_logits = grads.logits + grads.log_normalizer[..., None] * probs + d_logits_from_label
        label_probs = jnp.exp(logits_chunk.label_logit - logits_chunk.log_normalizer)
        d_label_logit = jnp.where(
            columns >= 0, grads.log_normalizer * label_probs + grads.label_logit, 0
        )
        return terms, d_logits, d_label_logit + _take_labels(grads.logits, columns)

    def _add_label_error(
        self,
        gradients: Gradients,
        error: Float[Array, "G B T"],
        states: Float[Array, "G B T D"],
        readout: Float[Array, "V D"],
        columns: Int[Array, "B T"],
    ) -> Gradients:
        """Corrects the rounding error in the label's column of the logits' gradient.

        E5M2 rounds that entry, nearly the same constant for every target, by up to an eighth. The
        bias would not average out, and would break the cancellation that Soft-MTP relies on.
        """
        d_states, d_readout = gradients
        if d_states is not None:
            is_trainable = jnp.arange(len(error))[:, None, None] >= self.fixed_depths
            d_states += (is_trainable * error)[..., None] * readout[columns]
        if d_readout is not None:
            corrections = (error[..., None] * states[..., self.frozen_column_count :]).sum(0)
            d_readout = d_readout.at[columns, self.frozen_column_count :].add(corrections)
        return Gradients(d_states, d_readout)


def compute_weighted_sum(terms: PerTokenLosses, weights: PerTokenLosses) -> Float[Array, ""]:
    return sum((jnp.sum(weight * terms[name]) for name, weight in weights.items()), jnp.zeros(()))


def _compute_gradient_scale(weights: PerTokenLosses, dtype: jnp.dtype) -> Float[Array, ""] | None:
    """For a dtype with five exponent bits, in which unscaled gradients would underflow."""
    if jnp.finfo(dtype).nexp == jnp.finfo(jnp.float32).nexp:
        return None
    total = sum((jnp.abs(weight).sum(0) for weight in weights.values()), jnp.zeros(()))
    return operands.compute_scale(_MAX_RELATIVE_GRADIENT * total.max(), dtype)


def _round_gradient(
    d_logits: Float[Array, "G C V"], dtype: jnp.dtype, scale: Float[Array, ""] | None
) -> Operand:
    """`d_logits / scale` in `dtype`. The scale is applied once, after the loop."""
    rows = d_logits.reshape(-1, d_logits.shape[-1])
    if scale is None:
        return Operand(rows.astype(dtype))
    return operands.quantize(rows, dtype, scale)._replace(scale=None)


def _make_logits_chunk(
    logits: Float[Array, "GC V"],
    log_normalizer: Float[Array, " GC"],
    columns: Int[Array, " C"],
    is_valid: Bool[Array, " C"],
    vocab_axis: VocabularyAxis,
) -> LogitsChunk:
    logits = logits.reshape(-1, len(columns), logits.shape[-1])
    label_logit = _take_labels(logits, columns).astype(jnp.float32)
    label_logit = jax.lax.psum(label_logit, vocab_axis.mesh_axes)
    # A label outside the vocabulary gives NaN, rather than a silently incorrect loss.
    label_logit = jnp.where(is_valid, label_logit, jnp.nan)
    log_normalizer = vocab_axis.merge(log_normalizer.reshape(logits.shape[:2]))
    return LogitsChunk(logits.astype(jnp.float32), log_normalizer, label_logit)


def _take_labels(values: Float[Array, "G C V"], columns: Int[Array, " C"]) -> Float[Array, "G C"]:
    """Zero where the label is in another shard of the vocabulary."""
    label_values = jnp.take_along_axis(values, columns[None, :, None], axis=-1)[..., 0]
    return jnp.where(columns >= 0, label_values, 0)


def _pad_to_multiple(array: Array, axis: int, multiple: int) -> Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, padding)
