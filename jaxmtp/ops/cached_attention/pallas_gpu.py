"""Decoding attention on Hopper, in Mosaic GPU: one kernel attends and updates the KV cache.

A thread block is one warpgroup, and owns one KV head of one sequence, or one split of it. It runs
an online softmax over blocks of 64 keys: first the new nodes, then the cache from its last block in
use to its first. In this order, only the first split reads a block that the new nodes are stored
in, and it stores them after its reads, so thread blocks need no synchronization.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from jaxmtp.ops.attention.pallas_gpu import (
    INITIAL_ROW_MAX,
    LOG2_E,
    SWIZZLE,
    Ref,
    accumulate_matmul,
    broadcast_vector,
    get_vector_layout,
    load_vector,
    make_accumulator,
)
from jaxmtp.ops.skinny_matmul_gpu import COMPILER_PARAMS, slice_padded, store_unoptimized
from jaxmtp.platforms import hardware

_BLOCK_SIZE = 64  # Query rows of a tile, and keys of a block.
_WORD_BITS = 32
_MAX_UNSPLIT_CAPACITY = 1024
_MAX_SPLIT_COUNT = 16


class _Buffers(NamedTuple):
    """A thread block's shared memory."""

    tile: Ref  # Queries, and then outputs. Row `head_offset * nodes_per_tile + node`.
    stages: Ref  # The ring buffer of key blocks and value blocks.
    new_entries: Ref  # The nodes' keys and values, unswizzled so that TMA can store single rows.
    tile_barrier: Ref
    stage_barriers: Ref
    entry_barrier: Ref


def supports_shape(node_count: int, group_size: int, head_dim: int, capacity: int) -> bool:
    """`group_size` is the number of query heads for each KV head."""
    return (
        1 <= node_count <= _BLOCK_SIZE
        and group_size <= _BLOCK_SIZE
        and head_dim in (64, 128)
        and capacity % _BLOCK_SIZE == 0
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
    """Implements `api.attend_cache` for bfloat16. Unused cache entries must be finite."""
    batch_size, node_count, head_count, head_dim = query.shape
    _, kv_head_count, capacity, _ = keys.shape
    group_size = head_count // kv_head_count
    tile_count = pl.cdiv(node_count, _BLOCK_SIZE // group_size)
    nodes_per_tile = pl.cdiv(node_count, tile_count)
    split_count = _select_split_count(batch_size * kv_head_count, capacity)
    # One operand makes XLA compute all three in one fusion. TMA swizzles only arrays of whole
    # 8-row tiles, or of one partial tile.
    nodes = jnp.concatenate([query, key, value], axis=2)
    if node_count > 8:
        nodes = jnp.pad(nodes, ((0, 0), (0, -node_count % 8), (0, 0), (0, 0)))
    grid = (batch_size, kv_head_count, split_count)
    # Thread blocks that share a multiprocessor each get 64 KiB of stages.
    stage_count = 2 if head_dim == 128 and math.prod(grid) > hardware.get_core_count() else 4
    cache = jax.new_ref(keys), jax.new_ref(values)
    partials, logsumexp = plgpu.kernel(
        functools.partial(_run_block, nodes_per_tile=nodes_per_tile),
        out_type=(
            jax.ShapeDtypeStruct((split_count, *query.shape), query.dtype),
            jax.ShapeDtypeStruct(
                (split_count, batch_size, kv_head_count, tile_count, _BLOCK_SIZE), jnp.float32
            ),
        ),
        scratch_types=[
            _Buffers(
                plgpu.SMEM((_BLOCK_SIZE, head_dim), query.dtype),
                plgpu.SMEM((stage_count, 2, _BLOCK_SIZE, head_dim), keys.dtype, transforms=SWIZZLE),
                plgpu.SMEM((2, node_count, head_dim), keys.dtype),
                plgpu.Barrier(num_arrivals=group_size),
                plgpu.Barrier(num_arrivals=2, num_barriers=stage_count),
                plgpu.Barrier(num_arrivals=2),
            )
        ],
        grid=grid,
        grid_names=("batch", "head", "split"),
        compiler_params=COMPILER_PARAMS,
        kernel_name="cached_attention",
    )(nodes, start, _pack_mask(tree_mask, tile_count, nodes_per_tile), *cache)
    output = (
        partials[0] if split_count == 1 else _combine_splits(partials, logsumexp, nodes_per_tile)
    )
    return output, jax.freeze(cache[0]), jax.freeze(cache[1])


def _select_split_count(head_count: int, capacity: int) -> int:
    """Fills each multiprocessor with up to two thread blocks, given `head_count` in the batch."""
    if capacity <= _MAX_UNSPLIT_CAPACITY:
        return 1
    return max(1, min(_MAX_SPLIT_COUNT, 2 * hardware.get_core_count() // head_count))


def _pack_mask(
    tree_mask: Bool[Array, "B R R"], tile_count: int, nodes_per_tile: int
) -> Int[Array, "B tiles words rows"]:
    """Each tile row's mask as 32-bit words. XLA computes it once for all layers."""
    node_count = tree_mask.shape[1]
    word_count = pl.cdiv(node_count, _WORD_BITS)
    padding = ((0, 0), (0, tile_count * nodes_per_tile - node_count), (0, -node_count % _WORD_BITS))
    bits = jnp.pad(tree_mask, padding).reshape(
        -1, tile_count, nodes_per_tile, word_count, _WORD_BITS
    )
    words = (bits.astype(jnp.int32) << jnp.arange(_WORD_BITS)).sum(axis=-1).swapaxes(2, 3)
    return words[..., np.arange(_BLOCK_SIZE) % nodes_per_tile]


def _combine_splits(
    partials: Float[Array, "splits B R H d"],
    logsumexp: Float[Array, "splits B KV tiles rows"],
    nodes_per_tile: int,
) -> Float[Array, "B R H d"]:
    """Averages the splits' outputs by their softmax denominators. XLA would take four kernels."""
    splits = range(len(partials))
    group_size = partials.shape[3] // logsumexp.shape[2]

    def combine_head(partials: Ref, logsumexp: Ref, output: Ref) -> None:
        batch, node, head = map(lax.axis_index, ("batch", "node", "head"))
        row = lax.rem(head, group_size) * nodes_per_tile + lax.rem(node, nodes_per_tile)
        row_index = (batch, lax.div(head, group_size), lax.div(node, nodes_per_tile), row)
        exponents = [logsumexp[split, *row_index] for split in splits]
        vectors = [load_vector(partials.at[split, batch, node, head], 0) for split in splits]
        max_exponent = functools.reduce(jnp.maximum, exponents)
        weights = [jnp.exp2(exponent - max_exponent) for exponent in exponents]
        terms = [weights[split] * vectors[split].astype(jnp.float32) for split in splits]
        total = functools.reduce(jnp.add, terms)
        average = jnp.divide(total, sum(weights))
        store_unoptimized(output.at[batch, node, head], average.astype(output.dtype))

    return plgpu.kernel(
        combine_head,
        out_type=jax.ShapeDtypeStruct(partials.shape[1:], partials.dtype),
        grid=partials.shape[1:4],
        grid_names=("batch", "node", "head"),
        compiler_params=COMPILER_PARAMS,
        kernel_name="cached_attention_combine",
    )(partials, logsumexp)


def _run_block(
    nodes: Ref,
    starts: Ref,
    mask_words: Ref,
    keys: Ref,
    values: Ref,
    output: Ref,
    logsumexp: Ref,
    buffers: _Buffers,
    *,
    nodes_per_tile: int,
) -> None:
    batch, head, split = map(lax.axis_index, ("batch", "head", "split"))
    split_count, _, node_count, head_count, head_dim = output.shape
    _, kv_head_count, capacity, _ = keys.shape
    group_size = head_count // kv_head_count
    stage_count = buffers.stages.shape[0]
    caches = (keys.at[batch, head], values.at[batch, head])
    node_heads = (head_count + head, head_count + kv_head_count + head)

    @pl.when(split == 0)
    def load_new_entries() -> None:
        for kv_index, node_head in enumerate(node_heads):
            plgpu.copy_gmem_to_smem(
                nodes.at[batch, :node_count, node_head],
                buffers.new_entries.at[kv_index],
                buffers.entry_barrier,
            )

    start = starts[batch]
    end_block = lax.div(jnp.clip(start, 0, capacity) + _BLOCK_SIZE - 1, _BLOCK_SIZE)
    # Step 0 is the nodes, and step i is cache block `end_block - i`.
    step_count = 1 + end_block
    split_steps = jnp.maximum(lax.div(step_count + split_count - 1, split_count), 2)
    first_step = jnp.minimum(split * split_steps, step_count)
    end_step = jnp.minimum(first_step + split_steps, step_count)

    def get_stage(step: Array) -> Array:
        return lax.rem(step, stage_count)

    def load_step(step: Array) -> None:
        def load_blocks(*sources: Ref) -> None:
            stage = get_stage(step)
            for kv_index, source in enumerate(sources):
                barrier = buffers.stage_barriers.at[stage]
                plgpu.copy_gmem_to_smem(source, buffers.stages.at[stage, kv_index], barrier)

        @pl.when(step == 0)
        def load_nodes() -> None:
            rows = slice_padded(_BLOCK_SIZE, "split")
            load_blocks(*(nodes.at[batch, rows, node_head] for node_head in node_heads))

        @pl.when((step > 0) & (step < end_step))
        def load_cache() -> None:
            rows = pl.ds((end_block - step) * _BLOCK_SIZE, _BLOCK_SIZE)
            load_blocks(*(cache.at[rows] for cache in caches))

    def attend_tile(tile_index: Array) -> None:
        first_node = tile_index * nodes_per_tile
        for head_offset in range(group_size):
            plgpu.copy_gmem_to_smem(
                nodes.at[batch, pl.ds(first_node, nodes_per_tile), head * group_size + head_offset],
                buffers.tile.at[pl.ds(head_offset * nodes_per_tile, nodes_per_tile)],
                buffers.tile_barrier,
            )
        pl.loop(first_step, first_step + stage_count)(load_step)
        words = [
            load_vector(mask_words.at[batch, tile_index, word], 0)
            for word in range(mask_words.shape[2])
        ]
        plgpu.barrier_wait(buffers.tile_barrier)
        # The rows that no copy fills are undefined, but rows are independent and those are unused.
        queries = plgpu.load(buffers.tile, layout=plgpu.Layout.WGMMA, optimized=False)

        def run_step(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            stage = get_stage(step)
            plgpu.barrier_wait(buffers.stage_barriers.at[stage])
            scores = _compute_scores(queries, buffers.stages.at[stage, 0])
            first_column = (end_block - step) * _BLOCK_SIZE
            scores = lax.cond(
                step == 0,
                lambda: _mask_nodes(scores, words),
                lambda: _mask_range(scores, start - first_column),
            )
            carry = _update_softmax(carry, scores, buffers.stages.at[stage, 1])
            load_step(step + stage_count)
            return carry

        initial = (
            make_accumulator((_BLOCK_SIZE, head_dim)),
            plgpu.layout_cast(
                jnp.full(_BLOCK_SIZE, INITIAL_ROW_MAX, jnp.float32), get_vector_layout(0)
            ),
            plgpu.layout_cast(jnp.zeros(_BLOCK_SIZE, jnp.float32), get_vector_layout(0)),
        )
        accumulator, row_max, sum_exp = lax.fori_loop(first_step, end_step, run_step, initial)
        # A row with an unmasked key has a sum near 1 or more. Any other row gets an output of zero.
        sum_exp = jnp.maximum(sum_exp, 2.0**-64)
        logsumexp[split, batch, head, tile_index] = row_max + jnp.log(sum_exp) * LOG2_E
        accumulator *= broadcast_vector(1 / sum_exp, accumulator, 0)
        store_unoptimized(buffers.tile, accumulator.astype(output.dtype))
        plgpu.commit_smem()

        def store_output(row_count: int) -> None:
            for head_offset in range(group_size):
                plgpu.copy_smem_to_gmem(
                    buffers.tile.at[pl.ds(head_offset * nodes_per_tile, row_count)],
                    output.at[
                        split, batch, pl.ds(first_node, row_count), head * group_size + head_offset
                    ],
                )

        if last_row_count := node_count % nodes_per_tile:
            is_full = first_node + nodes_per_tile <= node_count
            lax.cond(
                is_full, lambda: store_output(nodes_per_tile), lambda: store_output(last_row_count)
            )
        else:
            store_output(nodes_per_tile)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.loop(0, mask_words.shape[1])(attend_tile)

    @pl.when(split == 0)
    def store_new_entries() -> None:
        plgpu.barrier_wait(buffers.entry_barrier)

        @pl.loop(jnp.clip(-start, 0, node_count), jnp.clip(capacity - start, 0, node_count))
        def store_node(node: Array) -> None:
            for kv_index, cache in enumerate(caches):
                plgpu.copy_smem_to_gmem(
                    buffers.new_entries.at[kv_index, node], cache.at[start + node]
                )

    plgpu.wait_smem_to_gmem(0)


def _compute_scores(queries: Float[Array, "rows d"], key_block: Ref) -> Float[Array, "rows keys"]:
    def compute_scores(accumulator: Ref) -> Float[Array, "rows keys"]:
        plgpu.wgmma(accumulator, queries, key_block.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(compute_scores, plgpu.ACC((_BLOCK_SIZE, _BLOCK_SIZE), jnp.float32))


def _compute_columns(scores: Float[Array, "rows keys"]) -> Int[Array, "rows keys"]:
    return plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=plgpu.Layout.WGMMA)


def _mask_nodes(
    scores: Float[Array, "rows keys"], words: list[Int[Array, " rows"]]
) -> Float[Array, "rows keys"]:
    """Keeps the scores whose bit is set in their row's `words`."""
    columns = _compute_columns(scores)
    bits = jnp.zeros_like(columns)
    for index, word in enumerate(words):
        is_in_word = (columns & -_WORD_BITS) == index * _WORD_BITS
        bits = jnp.where(is_in_word, broadcast_vector(word, scores, 0), bits)
    is_unmasked = lax.shift_right_logical(bits, columns & (_WORD_BITS - 1)) & 1 == 1
    return jnp.where(is_unmasked, scores, -jnp.inf)


def _mask_range(
    scores: Float[Array, "rows keys"], column_limit: Int[Array, ""]
) -> Float[Array, "rows keys"]:
    """Keeps the columns below `column_limit`. Only the last cache block has columns to mask."""

    def apply_mask() -> Float[Array, "rows keys"]:
        return jnp.where(_compute_columns(scores) < column_limit, scores, -jnp.inf)

    return lax.cond(column_limit < _BLOCK_SIZE, apply_mask, lambda: scores)


def _update_softmax(
    carry: tuple[Array, Array, Array], scores: Float[Array, "rows keys"], value_block: Ref
) -> tuple[Array, Array, Array]:
    """One step of online softmax in base 2, on (accumulator, row maximum, sum of exponentials)."""
    accumulator, previous_max, sum_exp = carry
    scale = value_block.shape[1] ** -0.5 * LOG2_E
    row_max = jnp.maximum(previous_max, scores.max(axis=1) * scale)
    probs = jnp.exp2(scores * scale - broadcast_vector(row_max, scores, 0))
    rescale = jnp.exp2(previous_max - row_max)
    accumulator *= broadcast_vector(rescale, accumulator, 0)
    sum_exp = sum_exp * rescale + probs.sum(axis=1)
    return accumulate_matmul(accumulator, probs, value_block), row_max, sum_exp
