"""Attention of a block drafter in training: each block reads a span of context, and itself."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmtp.config.model import Attention
from jaxmtp.ops.attention.api import run_sharded, select_attention_backend
from jaxmtp.utils.integers import list_divisors

MAX_CHUNK_SCORES = 2**26  # That XLA's attention holds at once, on each device.


def compute_anchored_attention(
    query: Float[Array, "B Aγ H d"],
    key: Float[Array, "B T+Aγ KV d"],
    value: Float[Array, "B T+Aγ KV d"],
    spans: Int[Array, "B A 2"],
    backend: Attention = "auto",
) -> Float[Array, "B Aγ H d"]:
    """The γ rows of block a attend to each other, and to the context in `range(*spans[b, a])`.

    `key` and `value` have the T context positions first. Memory does not grow with A × T × H.
    """
    row_count, _, head_dim = query.shape[1:]
    uses_cudnn = (
        backend in ("auto", "cudnn")
        and row_count % 2 == 0
        and select_attention_backend("auto", query.dtype, head_dim, key.shape[1]) == "cudnn"
    )
    kernel = functools.partial(_attend_chunks, implementation="cudnn" if uses_cudnn else "xla")
    return run_sharded(kernel, query, key, value, spans)


def _attend_chunks(
    query: Array, key: Array, value: Array, spans: Array, implementation: Literal["xla", "cudnn"]
) -> Array:
    batch_size, row_count, head_count, _ = query.shape
    block_count = spans.shape[1]
    block_size = row_count // block_count
    length = key.shape[1] - row_count

    def attend(chunk: tuple[Array, ...]) -> Array:
        query, block_key, block_value, spans = chunk
        start, stop = jnp.split(spans.repeat(block_size, axis=1), 2, axis=-1)
        context_mask = (start <= jnp.arange(length)) & (jnp.arange(length) < stop)
        blocks = jnp.arange(query.shape[1]) // block_size
        block_mask = jnp.broadcast_to(blocks[:, None] == blocks, (batch_size, *blocks.shape * 2))
        return jax.nn.dot_product_attention(
            query,
            jnp.concatenate([key[:, :length], block_key], axis=1),
            jnp.concatenate([value[:, :length], block_value], axis=1),
            mask=jnp.concatenate([context_mask, block_mask], axis=-1)[:, None],
            implementation=implementation,
        )

    inputs = query, key[:, length:], value[:, length:], spans
    if implementation == "cudnn":
        return attend(inputs)

    def count_scores(chunk_count: int) -> int:
        chunk_rows = row_count // chunk_count
        return batch_size * head_count * chunk_rows * (length + chunk_rows)

    counts = (n for n in list_divisors(block_count) if count_scores(n) <= MAX_CHUNK_SCORES)
    chunk_count = next(counts, block_count)
    chunks = tuple(
        array.reshape(batch_size, chunk_count, -1, *array.shape[2:]).swapaxes(0, 1)
        for array in inputs
    )
    # The backward pass recomputes each chunk's scores.
    return jax.lax.map(jax.checkpoint(attend), chunks).swapaxes(0, 1).reshape(query.shape)
