"""Checks the accelerator's attention kernels against XLA."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.agreement import check_against_xla
from benchmarks.bench import BenchmarkContext, BenchmarkResult
from jaxmtp.model.masks import get_segment_starts
from jaxmtp.ops.attention.anchored import compute_anchored_attention
from jaxmtp.ops.attention.api import compute_causal_attention
from jaxmtp.platforms import hardware


def _compute_loss(segment_starts: jax.Array | None, backend: Any, *qkv: jax.Array) -> jax.Array:
    query, key, value = qkv
    return jnp.sum(
        compute_causal_attention(query, key, value, segment_starts, backend).astype(jnp.float32)
        ** 2
    )


def _compute_anchored_loss(backend: Any, query: jax.Array, *key_value: jax.Array) -> jax.Array:
    """32 blocks of 7 rows, whose context is the other 288 positions."""
    stops = jnp.arange(64).reshape(2, 32) * 4
    spans = jnp.stack([stops // 2, stops], axis=-1)
    output = compute_anchored_attention(query[:, : 32 * 7], *key_value, spans, backend)
    return jnp.sum(output.astype(jnp.float32) ** 2)


def run_benchmarks(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    backends = ["splash" if hardware.get_platform() == "tpu" else "cudnn"]
    if hardware.is_hopper():
        backends.append("pallas_gpu")
    shapes = ((2, 512, head_count, 64) for head_count in (4, 2, 2))
    qkv = [
        jax.random.normal(jax.random.key(seed), shape, context.dtype)
        for seed, shape in enumerate(shapes)
    ]
    packed_starts = get_segment_starts(jnp.arange(1024).reshape(2, -1) // 90)
    for case, segment_starts in (("one document", None), ("several documents", packed_starts)):
        for backend in backends:
            yield check_against_xla(
                case, functools.partial(_compute_loss, segment_starts), backend, qkv
            )
    if "cudnn" in backends:
        yield check_against_xla("a block drafter", _compute_anchored_loss, "cudnn", qkv)
