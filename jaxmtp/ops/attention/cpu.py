"""Causal attention for CPUs, which keeps its scores in cache and skips most of the masked half.

As in FlashAttention, the backward pass recomputes the probabilities from their logsumexp.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmtp.ops.residuals import mark_residuals

_MIN_BLOCK_SIZE = 64
_MAX_BLOCK_COUNT = 8  # Each block is traced and compiled separately.
_MAX_CACHED_SCORES = 2**19

_einsum_f32 = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def compute_blocked_attention(
    query: Float[Array, "B T H d"],
    key: Float[Array, "B T KV d"],
    value: Float[Array, "B T KV d"],
    segment_starts: Int[Array, "B T"] | None,
) -> Float[Array, "B T H d"]:
    batch_size, length, head_count, head_dim = query.shape

    def to_head_major(array: Array) -> Float[Array, "BH T d"]:
        repeated = array.swapaxes(1, 2).repeat(head_count // array.shape[2], axis=1)
        return repeated.reshape(batch_size * head_count, length, head_dim)

    segment_starts = None if segment_starts is None else segment_starts.repeat(head_count, axis=0)
    output = _attend(*map(to_head_major, (query * head_dim**-0.5, key, value)), segment_starts)
    return output.reshape(batch_size, head_count, length, head_dim).swapaxes(1, 2)


@jax.custom_vjp
def _attend(*inputs: Any) -> Float[Array, "BH T d"]:
    # No backward pass saves the inputs here, so XLA would recompute them in each block's slice.
    return _map_over_heads(_compute_forward, *jax.lax.optimization_barrier(inputs))[0]


def _attend_forward(*inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    output, log_normalizer = mark_residuals(_map_over_heads(_compute_forward, *inputs))
    return output, (*inputs, output, log_normalizer)


def _attend_backward(residuals: tuple[Any, ...], d_output: Array) -> tuple[Array | None, ...]:
    return *_map_over_heads(_compute_backward, *residuals, d_output), None


_attend.defvjp(_attend_forward, _attend_backward)


def _compute_forward(
    query: Float[Array, "T d"], key: Array, value: Array, segment_starts: Array | None
) -> tuple[Float[Array, "T d"], Float[Array, "T 1"]]:
    outputs = []
    log_normalizers = []
    for _, key_slice, scores in _iterate_score_blocks(query, key, segment_starts):
        row_max = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - row_max)
        sum_exp = weights.sum(-1, keepdims=True)
        outputs.append(
            _einsum_f32("ts,sd->td", weights.astype(value.dtype), value[key_slice]) / sum_exp
        )
        log_normalizers.append(row_max + jnp.log(sum_exp))
    return jnp.concatenate(outputs).astype(query.dtype), jnp.concatenate(log_normalizers)


def _compute_backward(
    query: Float[Array, "T d"],
    key: Array,
    value: Array,
    segment_starts: Array | None,
    output: Array,
    log_normalizer: Float[Array, "T 1"],
    d_output: Float[Array, "T d"],
) -> tuple[Array, ...]:
    dtype = query.dtype
    delta = jnp.sum(d_output * output, -1, jnp.float32, keepdims=True)
    d_query = []
    d_key = jnp.zeros(key.shape)
    d_value = jnp.zeros(value.shape)
    for query_slice, key_slice, scores in _iterate_score_blocks(query, key, segment_starts):
        weights = jnp.exp(scores - log_normalizer[query_slice])
        d_weights = _einsum_f32("td,sd->ts", d_output[query_slice], value[key_slice])
        d_scores = (weights * (d_weights - delta[query_slice])).astype(dtype)
        d_query.append(_einsum_f32("ts,sd->td", d_scores, key[key_slice]))
        padding = ((0, len(key) - key_slice.stop), (0, 0))
        d_key += jnp.pad(_einsum_f32("ts,td->sd", d_scores, query[query_slice]), padding)
        d_value += jnp.pad(
            _einsum_f32("ts,td->sd", weights.astype(dtype), d_output[query_slice]), padding
        )
    return tuple(x.astype(dtype) for x in (jnp.concatenate(d_query), d_key, d_value))


def _iterate_score_blocks(
    query: Float[Array, "T d"], key: Float[Array, "T d"], segment_starts: Int[Array, " T"] | None
) -> Iterator[tuple[slice, slice, Float[Array, "queries keys"]]]:
    """Yields each query block's scores against the keys up to its last position."""
    length = len(query)
    block_size = _get_block_size(len(query))
    for start in range(0, length, block_size):
        query_slice = slice(start, min(start + block_size, length))
        key_slice = slice(min(start + block_size, length))
        mask = jnp.arange(start, query_slice.stop)[:, None] >= jnp.arange(query_slice.stop)
        if segment_starts is not None:
            mask &= segment_starts[query_slice, None] == segment_starts[key_slice]
        yield (
            query_slice,
            key_slice,
            jnp.where(mask, _einsum_f32("td,sd->ts", query[query_slice], key[key_slice]), -1e30),
        )


def _get_block_size(length: int) -> int:
    return min(length, max(_MIN_BLOCK_SIZE, -(-length // _MAX_BLOCK_COUNT)))


def _map_over_heads(function: Callable[..., Any], *arrays: Any) -> Any:
    head_count, length = arrays[0].shape[:2]
    max_batch_size = max(1, _MAX_CACHED_SCORES // (length * _get_block_size(length)))
    batch_size = max(
        n for n in range(1, min(max_batch_size, head_count) + 1) if head_count % n == 0
    )
    return jax.lax.map(lambda head: function(*head), arrays, batch_size=batch_size)
