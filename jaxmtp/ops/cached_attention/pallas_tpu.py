"""Decoding attention on TPUs. XLA updates the KV cache, and a Pallas kernel attends to it.

The grid has as many steps as the longest sequence has blocks. A shorter sequence repeats the index
of its last block, which the pipeline does not fetch again.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from jaxmtp.ops.cached_attention.xla import append_entries

_LANE_COUNT = 128
_SUBLANE_COUNT = 16  # Of bfloat16.
_MAX_BLOCK_SIZE = 512
_MAX_ROW_COUNT = 512
# These bound the VMEM of a step's KV heads: their cache blocks, and their rows' accumulators.
_MAX_STEP_KEYS = 4096
_MAX_STEP_ROWS = 1024
# Finite, so that a row whose first block is fully masked does not compute -inf - -inf.
_INITIAL_ROW_MAX = -1e30


def supports_shape(node_count: int, group_size: int, head_dim: int, capacity: int) -> bool:
    """`group_size` is the number of query heads for each KV head."""
    return (
        1 <= node_count <= _LANE_COUNT
        and node_count * group_size <= _MAX_ROW_COUNT
        and head_dim in (64, 128)
        and capacity % _LANE_COUNT == 0
    )


@jax.jit
def attend_cache(
    query: Float[Array, "B R H d"],
    key: Float[Array, "B R KV d"],
    value: Float[Array, "B R KV d"],
    keys: Float[Array, "B KV S d"],
    values: Float[Array, "B KV S d"],
    start: Int[Array, " B"],
    tree_mask: Bool[Array, "B R R"],
) -> tuple[Float[Array, "B R H d"], Float[Array, "B KV S d"], Float[Array, "B KV S d"]]:
    """Implements `api.attend_cache`."""
    batch_size, node_count, head_count, head_dim = query.shape
    _, kv_head_count, capacity, _ = keys.shape
    group_size = head_count // kv_head_count
    keys, values = append_entries(keys, key, start), append_entries(values, value, start)

    # A KV head's row `node * group_size + member` is one query head of one node.
    row_count = node_count * group_size
    grouped_shape = (batch_size, node_count, kv_head_count, group_size, head_dim)
    rows = query.reshape(grouped_shape).swapaxes(1, 2)
    rows = _pad_axis(rows.reshape(batch_size, kv_head_count, -1, head_dim), 2, _SUBLANE_COUNT)
    key, value = (_pad_axis(nodes.swapaxes(1, 2), 2, _LANE_COUNT) for nodes in (key, value))
    mask = jnp.repeat(tree_mask.astype(jnp.int32), group_size, axis=1)
    mask = _pad_axis(_pad_axis(mask, 1, _SUBLANE_COUNT), 2, _LANE_COUNT)

    block_size = math.gcd(capacity, _MAX_BLOCK_SIZE)
    max_heads = min(_MAX_STEP_KEYS // block_size, _MAX_STEP_ROWS // rows.shape[2])
    step_heads = max(count for count in range(1, max_heads + 1) if kv_head_count % count == 0)
    lengths = jnp.clip(start, 0, capacity)

    def get_cache_index(batch: Array, head: Array, step: Array, lengths: jax.Ref) -> tuple:
        last_block = lax.div(jnp.maximum(lengths[batch] - 1, 0), block_size)
        return batch, head, jnp.minimum(step, last_block), 0

    def make_head_spec(array: Array) -> pl.BlockSpec:
        shape = (None, step_heads, *array.shape[2:])
        return pl.BlockSpec(shape, lambda batch, head, *_: (batch, head, 0, 0))

    cache_spec = pl.BlockSpec((None, step_heads, block_size, head_dim), get_cache_index)
    mask_spec = pl.BlockSpec((None, *mask.shape[1:]), lambda batch, *_: (batch, 0, 0))
    step_count = jnp.maximum(pl.cdiv(lengths.max(), block_size), 1)
    output = pl.pallas_call(
        _run_step,
        out_shape=jax.ShapeDtypeStruct(rows.shape, rows.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch_size, kv_head_count // step_heads, step_count),
            in_specs=[*map(make_head_spec, (rows, key, value)), mask_spec, cache_spec, cache_spec],
            out_specs=make_head_spec(rows),
            scratch_shapes=[
                pltpu.VMEM((step_heads, rows.shape[2], width), jnp.float32)
                for width in (head_dim, 1, 1)
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        name="cached_attention",
    )(lengths, rows, key, value, mask, keys, values)
    output = output[:, :, :row_count].reshape(batch_size, kv_head_count, node_count, -1)
    return output.swapaxes(1, 2).reshape(query.shape), keys, values


def _pad_axis(array: Array, axis: int, multiple: int) -> Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, padding)


def _run_step(
    lengths: jax.Ref,
    queries: jax.Ref,
    node_keys: jax.Ref,
    node_values: jax.Ref,
    node_mask: jax.Ref,
    keys: jax.Ref,
    values: jax.Ref,
    output: jax.Ref,
    accumulator: jax.Ref,
    row_max: jax.Ref,
    sum_exp: jax.Ref,
) -> None:
    """Online softmax over the new nodes in the first step, and over one cache block in each."""
    head_count, row_count, head_dim = queries.shape
    block_size = keys.shape[1]
    length = lengths[pl.program_id(0)]
    step = pl.program_id(2)

    def update_softmax(keys: jax.Ref, values: jax.Ref, mask: Bool[Array, "rows keys"]) -> None:
        for head in range(head_count):
            scores = jnp.einsum(
                "rd,kd->rk", queries[head], keys[head], preferred_element_type=jnp.float32
            )
            scores = jnp.where(mask, scores * head_dim**-0.5, -jnp.inf)
            new_max = jnp.maximum(row_max[head], scores.max(axis=1, keepdims=True))
            rescale = jnp.exp(row_max[head] - new_max)
            probs = jnp.exp(scores - new_max)
            row_max[head] = new_max
            sum_exp[head] = sum_exp[head] * rescale + probs.sum(axis=1, keepdims=True)
            accumulator[head] = accumulator[head] * rescale + jnp.dot(
                probs.astype(values.dtype), values[head], preferred_element_type=jnp.float32
            )

    @pl.when(step == 0)
    def attend_nodes() -> None:
        accumulator[...] = jnp.zeros_like(accumulator)
        row_max[...] = jnp.full_like(row_max, _INITIAL_ROW_MAX)
        sum_exp[...] = jnp.zeros_like(sum_exp)
        update_softmax(node_keys, node_values, node_mask[...] != 0)

    @pl.when(step * block_size < length)
    def attend_block() -> None:
        indices = step * block_size + lax.broadcasted_iota(jnp.int32, (row_count, block_size), 1)
        update_softmax(keys, values, indices < length)

    @pl.when(step == pl.num_programs(2) - 1)
    def store_output() -> None:
        # A row with an unmasked key has a sum of at least 1. Any other row gets an output of zero.
        output[...] = (accumulator[...] / jnp.maximum(sum_exp[...], 1)).astype(output.dtype)
