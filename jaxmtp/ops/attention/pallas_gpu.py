"""FlashAttention for packed documents on Hopper, in Mosaic GPU.

A thread block is one warpgroup. It owns a block of rows (queries, or keys in the key-value gradient
kernel) and pipelines over only the column blocks that are causal and share a document with them.
Several thread blocks fit a multiprocessor, so one's softmax and prologue overlap another's matmuls.
Every output block has one writer, so there are no atomics and the gradients are deterministic.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxmtp.ops.hopper_matmul import get_swizzle_transforms
from jaxmtp.ops.residuals import mark_residuals

type Ref = Any  # Pallas has no public type for a transformed reference.


class Tile(NamedTuple):
    """One kernel's block sizes, which are multiples of 64, and its pipeline depth."""

    rows: int
    columns: int
    stages: int


class Tiling(NamedTuple):
    forward: Tile
    query_grad: Tile
    key_value_grad: Tile


# By padded head_dim.
TILINGS = {
    64: Tiling(Tile(64, 64, 2), Tile(64, 64, 2), Tile(64, 64, 2)),
    128: Tiling(Tile(64, 64, 2), Tile(64, 64, 2), Tile(64, 64, 2)),
}
_SWIZZLE_WIDTH = 64  # Elements of bf16 in a 128-byte swizzle.
SWIZZLE = get_swizzle_transforms(jnp.bfloat16)
_LANE_BITS = 0b110  # The bits of a `wgmma` column index that depend on the CUDA thread.
LOG2_E = math.log2(math.e)
# Finite, so that a row whose first block is fully masked does not compute -inf - -inf.
INITIAL_ROW_MAX = -1e30


@functools.partial(jax.jit, static_argnames="tiling")
def compute_packed_attention(
    query: Float[Array, "B T H d"],
    key: Float[Array, "B T KV d"],
    value: Float[Array, "B T KV d"],
    segment_starts: Int[Array, "B T"] | None,
    tiling: Tiling | None = None,
) -> Float[Array, "B T H d"]:
    """Position t attends to keys `segment_starts[b, t]`, the start of its document, through t.

    Takes bfloat16 and a head_dim of at most 128. `tiling` overrides `TILINGS`.
    """
    batch_size, length, _, head_dim = query.shape
    head_padding = -head_dim % _SWIZZLE_WIDTH
    tiling = tiling or TILINGS[head_dim + head_padding]
    padding = -length % math.lcm(*(math.lcm(tile.rows, tile.columns) for tile in tiling))
    if segment_starts is None:
        segment_starts = jnp.zeros((batch_size, length), jnp.int32)
    # Padding is one more document. Clipping keeps every pipeline's step count positive.
    starts = jnp.pad(
        segment_starts.astype(jnp.int32), ((0, 0), (0, padding)), constant_values=length
    )
    starts = jnp.clip(starts, 0, jnp.arange(length + padding, dtype=jnp.int32))
    pad_width = ((0, 0), (0, padding), (0, 0), (0, head_padding))
    query, key, value = (jnp.pad(array, pad_width) for array in (query, key, value))
    return _attend(query, key, value, starts, head_dim**-0.5, tiling)[:, :length, :, :head_dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(
    query: Float[Array, "B T H d"],
    key: Float[Array, "B T KV d"],
    value: Float[Array, "B T KV d"],
    starts: Int[Array, "B T"],
    scale: float,
    tiling: Tiling,
) -> Float[Array, "B T H d"]:
    return _attend_forward(query, key, value, starts, scale, tiling)[0]


def _attend_forward(
    query: Float[Array, "B T H d"],
    key: Float[Array, "B T KV d"],
    value: Float[Array, "B T KV d"],
    starts: Int[Array, "B T"],
    scale: float,
    tiling: Tiling,
) -> tuple[Float[Array, "B T H d"], tuple[Array, ...]]:
    batch_size, length, head_count, _ = query.shape
    statistics = jax.ShapeDtypeStruct((batch_size, head_count, length), jnp.float32)
    forward = _build_kernel(_forward_kernel, (query, statistics), 1, scale, tiling.forward)
    output, logsumexp = mark_residuals(forward(query, key, value, starts))
    return output, (query, key, value, starts, output, logsumexp)


def _attend_backward(
    scale: float, tiling: Tiling, residuals: tuple[Array, ...], d_output: Float[Array, "B T H d"]
) -> tuple[Float[Array, "B T H d"], Float[Array, "B T KV d"], Float[Array, "B T KV d"], None]:
    query, key, value, starts, output, logsumexp = residuals
    query_grad = _build_kernel(_query_grad_kernel, (query, logsumexp), 2, scale, tiling.query_grad)
    d_query, delta = query_grad(query, key, value, starts, d_output, logsumexp, output)
    key_value_grad = _build_kernel(
        _key_value_grad_kernel, (key, value), 2, scale, tiling.key_value_grad
    )
    ends = _compute_document_ends(starts)
    d_key, d_value = key_value_grad(query, key, value, ends, d_output, logsumexp, delta)
    return d_query, d_key, d_value, None


_attend.defvjp(_attend_forward, _attend_backward)


def _compute_document_ends(starts: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """Returns the last position of each position's document."""
    positions = jnp.arange(starts.shape[1], dtype=jnp.int32)
    is_last = jnp.roll(starts, -1, axis=1) != starts
    return lax.cummin(jnp.where(is_last, positions, positions[-1]), axis=1, reverse=True)


def _build_kernel(
    body: Callable[..., None], outputs: Sequence[Any], buffer_count: int, scale: float, tile: Tile
) -> Callable[..., tuple[Array, Array]]:
    """Maps `body` over the row blocks of `outputs[0]`, with `buffer_count` shared-memory blocks."""
    batch_size, length, head_count, head_dim = outputs[0].shape
    buffer = plgpu.SMEM((tile.rows, head_dim), outputs[0].dtype, transforms=SWIZZLE)
    return plgpu.kernel(
        functools.partial(body, scale=scale, tile=tile),
        out_type=tuple(jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs),
        scratch_types=[*[buffer] * buffer_count, plgpu.Barrier(num_arrivals=buffer_count)],
        grid=(batch_size, head_count, length // tile.rows),
        grid_names=("batch", "head", "block"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        kernel_name=f"packed_attention{body.__name__}",
    )


def _forward_kernel(
    query: Ref,
    key: Ref,
    value: Ref,
    starts: Ref,
    output: Ref,
    logsumexp: Ref,
    query_block: Ref,
    barrier: Ref,
    *,
    scale: float,
    tile: Tile,
) -> None:
    """Online softmax in base 2, which is also the base of `logsumexp`."""
    batch, head, rows = _get_query_block(query, tile)
    plgpu.copy_gmem_to_smem(query.at[batch, rows, head], query_block, barrier)

    def update_softmax(
        is_first_step: Array,
        apply_mask: Callable[[Array], Array],
        key_block: Ref,
        value_block: Ref,
        carry: tuple[Array, Array, Array],
    ) -> tuple[Array, Array, Array]:
        accumulator, previous_max, sum_exp = carry
        # Waiting here overlaps the query's copy with the pipeline's first copies.
        pl.when(is_first_step)(lambda: plgpu.barrier_wait(barrier))
        scores = apply_mask(_compute_scores(query_block, key_block))
        row_max = jnp.maximum(previous_max, scores.max(axis=1) * (scale * LOG2_E))
        probs = jnp.exp2(scores * (scale * LOG2_E) - broadcast_vector(row_max, scores, 0))
        rescale = jnp.exp2(previous_max - row_max)
        sum_exp = sum_exp * rescale + probs.sum(axis=1)
        accumulator *= broadcast_vector(rescale, accumulator, 0)
        return accumulate_matmul(accumulator, probs, value_block), row_max, sum_exp

    initial = (
        make_accumulator(query_block.shape),
        plgpu.layout_cast(jnp.full(tile.rows, INITIAL_ROW_MAX, jnp.float32), get_vector_layout(0)),
        plgpu.layout_cast(jnp.zeros(tile.rows, jnp.float32), get_vector_layout(0)),
    )
    accumulator, row_max, sum_exp = _scan_keys(
        update_softmax, initial, query, key, value, starts, tile
    )
    logsumexp[batch, head, rows] = row_max + jnp.log(sum_exp) * LOG2_E
    accumulator *= broadcast_vector(1 / sum_exp, accumulator, 0)
    _store_blocks((accumulator, query_block, output.at[batch, rows, head]))


def _query_grad_kernel(
    query: Ref,
    key: Ref,
    value: Ref,
    starts: Ref,
    d_output: Ref,
    logsumexp: Ref,
    output: Ref,
    d_query: Ref,
    delta: Ref,
    query_block: Ref,
    d_output_block: Ref,
    barrier: Ref,
    *,
    scale: float,
    tile: Tile,
) -> None:
    """Also writes `delta`, each row's sum of output × d_output, for the key-value kernel."""
    batch, head, rows = _get_query_block(query, tile)
    plgpu.copy_gmem_to_smem(query.at[batch, rows, head], query_block, barrier)
    plgpu.copy_gmem_to_smem(d_output.at[batch, rows, head], d_output_block, barrier)
    row_logsumexp = load_vector(logsumexp.at[batch, head, rows], 0)
    outputs = plgpu.load(output.at[batch, rows, head], layout=plgpu.Layout.WGMMA, optimized=False)
    plgpu.barrier_wait(barrier)
    row_delta = (outputs.astype(jnp.float32) * d_output_block[...].astype(jnp.float32)).sum(axis=1)
    delta[batch, head, rows] = row_delta

    def update_grad(
        _: Array,
        apply_mask: Callable[[Array], Array],
        key_block: Ref,
        value_block: Ref,
        grad: Array,
    ) -> Array:
        scores = apply_mask(_compute_scores(query_block, key_block))

        def compute_d_scores(d_probs: Ref) -> Float[Array, "rows columns"]:
            plgpu.wgmma(d_probs, d_output_block, value_block.transpose((1, 0)))
            probs = jnp.exp2(scores * (scale * LOG2_E) - broadcast_vector(row_logsumexp, scores, 0))
            return probs * (d_probs[...] - broadcast_vector(row_delta, scores, 0))

        d_scores = pl.run_scoped(
            compute_d_scores, plgpu.ACC((tile.rows, tile.columns), jnp.float32)
        )
        return accumulate_matmul(grad, d_scores, key_block)

    grad = _scan_keys(
        update_grad, make_accumulator(query_block.shape), query, key, value, starts, tile
    )
    _store_blocks((grad * scale, query_block, d_query.at[batch, rows, head]))


def _key_value_grad_kernel(
    query: Ref,
    key: Ref,
    value: Ref,
    ends: Ref,
    d_output: Ref,
    logsumexp: Ref,
    delta: Ref,
    d_key: Ref,
    d_value: Ref,
    key_block: Ref,
    value_block: Ref,
    barrier: Ref,
    *,
    scale: float,
    tile: Tile,
) -> None:
    """Works on transposed scores, and sums over the query heads that share a key-value head."""
    batch = lax.axis_index("batch")
    head = lax.axis_index("head")
    first_row = lax.axis_index("block") * tile.rows
    last_row = first_row + tile.rows - 1
    rows = pl.ds(first_row, tile.rows)
    plgpu.copy_gmem_to_smem(key.at[batch, rows, head], key_block, barrier)
    plgpu.copy_gmem_to_smem(value.at[batch, rows, head], value_block, barrier)
    group_size = query.shape[2] // key.shape[2]
    first_block = lax.div(first_row, jnp.int32(tile.columns))
    last_block = lax.div(ends[batch, last_row], jnp.int32(tile.columns))
    row_ends = load_vector(ends.at[batch, rows], 0)
    unmasked_range = (last_row, ends[batch, first_row])

    def update_grads(
        indices: tuple[Array, Array],
        query_block: Ref,
        d_output_block: Ref,
        logsumexp_block: Ref,
        delta_block: Ref,
        grads: tuple[Array, Array],
    ) -> tuple[Array, Array]:
        head_offset, step = indices
        pl.when(head_offset + step == 0)(lambda: plgpu.barrier_wait(barrier))
        scores = _compute_scores(key_block, query_block)
        first_column = (first_block + step) * tile.columns
        scores = _mask_scores(scores, first_column, (first_row, row_ends), unmasked_range)

        def accumulate_grads(key_grad: Ref, value_grad: Ref, d_probs: Ref) -> None:
            # `wgmma` is asynchronous: each of the first two overlaps the arithmetic after it.
            plgpu.wgmma(d_probs, value_block, d_output_block.transpose((1, 0)))
            column_logsumexp = broadcast_vector(load_vector(logsumexp_block, 1), scores, 1)
            probs = jnp.exp2(scores * (scale * LOG2_E) - column_logsumexp)
            plgpu.wgmma(value_grad, probs.astype(value.dtype), d_output_block)
            d_scores = plgpu.wgmma_accumulator_load(d_probs, wait_n=1)
            d_scores = probs * (d_scores - broadcast_vector(load_vector(delta_block, 1), scores, 1))
            plgpu.wgmma(key_grad, d_scores.astype(key.dtype), query_block)
            plgpu.commit_smem()  # Orders the two vector loads before TMA refills their buffers.

        def allocate_d_probs(accumulators: tuple[Ref, Ref]) -> None:
            body = functools.partial(accumulate_grads, *accumulators)
            pl.run_scoped(body, plgpu.ACC((tile.rows, tile.columns), jnp.float32))

        return pl.run_state(allocate_d_probs)(tuple(map(plgpu.ACC.init, grads)))

    matrix_spec = plgpu.BlockSpec(
        (tile.columns, None, key.shape[3]),
        lambda head_offset, step: (first_block + step, head * group_size + head_offset, 0),
        transforms=SWIZZLE,
    )
    vector_spec = plgpu.BlockSpec(
        (None, tile.columns),
        lambda head_offset, step: (head * group_size + head_offset, first_block + step),
    )
    key_grad, value_grad = plgpu.emit_pipeline(
        update_grads,
        grid=(group_size, last_block - first_block + 1),
        in_specs=[matrix_spec, matrix_spec, vector_spec, vector_spec],
        max_concurrent_steps=tile.stages,
        init_carry=(make_accumulator(key_block.shape), make_accumulator(value_block.shape)),
    )(query.at[batch], d_output.at[batch], logsumexp.at[batch], delta.at[batch])
    _store_blocks(
        (key_grad * scale, key_block, d_key.at[batch, rows, head]),
        (value_grad, value_block, d_value.at[batch, rows, head]),
    )


def _get_query_block(query: Ref, tile: Tile) -> tuple[Array, Array, Any]:
    """Returns this thread block's batch index, head index and slice of rows."""
    # Later queries have more keys on average. Scheduling them first shortens the last wave.
    first_row = query.shape[1] - (lax.axis_index("block") + 1) * tile.rows
    return lax.axis_index("batch"), lax.axis_index("head"), pl.ds(first_row, tile.rows)


def _scan_keys[Carry](
    update: Callable[..., Carry],
    initial: Carry,
    query: Ref,
    key: Ref,
    value: Ref,
    starts: Ref,
    tile: Tile,
) -> Carry:
    """Folds `update` over the key blocks from the first row's document start to the diagonal."""
    batch, head, rows = _get_query_block(query, tile)
    key_head = lax.div(head, jnp.int32(query.shape[2] // key.shape[2]))
    last_row = rows.start + tile.rows - 1
    first_block = lax.div(starts[batch, rows.start], jnp.int32(tile.columns))
    last_block = lax.div(last_row, jnp.int32(tile.columns))
    apply_mask = functools.partial(
        _mask_scores,
        row_ranges=(load_vector(starts.at[batch, rows], 0), rows.start),
        unmasked_range=(starts[batch, last_row], rows.start),
    )

    def run_step(indices: tuple[Array], key_block: Ref, value_block: Ref, carry: Carry) -> Carry:
        (step,) = indices
        mask_block = functools.partial(apply_mask, first_column=(first_block + step) * tile.columns)
        return update(step == 0, mask_block, key_block, value_block, carry)

    spec = plgpu.BlockSpec(
        (tile.columns, key.shape[3]), lambda step: (first_block + step, 0), transforms=SWIZZLE
    )
    return plgpu.emit_pipeline(
        run_step,
        grid=(last_block - first_block + 1,),
        in_specs=[spec, spec],
        max_concurrent_steps=tile.stages,
        init_carry=initial,
    )(key.at[batch, :, key_head], value.at[batch, :, key_head])


def _mask_scores(
    scores: Float[Array, "rows columns"],
    first_column: Int[Array, ""],
    row_ranges: tuple[Array, Array],
    unmasked_range: tuple[Int[Array, ""], Int[Array, ""]],
) -> Float[Array, "rows columns"]:
    """Sets scores to -inf outside each row's inclusive range of columns.

    A bound in `row_ranges` is a vector, or the first row's position to denote the diagonal.
    `unmasked_range` is the intersection of the rows' ranges: a block inside it skips the mask.
    """

    def compute_indices(axis: int) -> Int[Array, "rows columns"]:
        return plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=plgpu.Layout.WGMMA)

    def apply_mask() -> Float[Array, "rows columns"]:
        lower, upper = (
            broadcast_vector(bound, scores, 0) if bound.ndim else bound + compute_indices(0)
            for bound in row_ranges
        )
        # Without the lane's bits a column index is a constant, which saves about 20 registers.
        columns = compute_indices(1)
        offset = (columns & _LANE_BITS) + first_column
        columns &= ~_LANE_BITS
        is_unmasked = (lower - offset <= columns) & (columns <= upper - offset)
        return jnp.where(is_unmasked, scores, -jnp.inf)

    last_column = first_column + scores.shape[1] - 1
    needs_mask = (first_column < unmasked_range[0]) | (last_column > unmasked_range[1])
    return lax.cond(needs_mask, apply_mask, lambda: scores)


def _compute_scores(row_block: Ref, column_block: Ref) -> Float[Array, "rows columns"]:
    def multiply_blocks(accumulator: Ref) -> Float[Array, "rows columns"]:
        plgpu.wgmma(accumulator, row_block, column_block.transpose((1, 0)))
        return accumulator[...]

    shape = (row_block.shape[0], column_block.shape[0])
    return pl.run_scoped(multiply_blocks, plgpu.ACC(shape, jnp.float32))


def accumulate_matmul(
    total: Float[Array, "rows d"], weights: Float[Array, "rows columns"], block: Ref
) -> Float[Array, "rows d"]:
    """Returns `total + weights @ block`. `run_state` waits, so the pipeline can refill `block`."""
    weights = weights.astype(block.dtype)
    return pl.run_state(lambda result: plgpu.wgmma(result, weights, block))(plgpu.ACC.init(total))


def _store_blocks(*stores: tuple[Float[Array, "rows d"], Ref, Ref]) -> None:
    """Writes each (values, shared-memory buffer, destination) to global memory with TMA."""
    for values, buffer, destination in stores:
        buffer[...] = values.astype(buffer.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, destination)
    plgpu.wait_smem_to_gmem(0)


def make_accumulator(shape: tuple[int, ...]) -> Float[Array, "rows columns"]:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def get_vector_layout(axis: int) -> Any:
    """Returns the register layout of a vector along `axis` of a `wgmma` result."""
    return plgpu.Layout.WGMMA.reduce(1 - axis)


def load_vector(source: Ref, axis: int) -> Array:
    return plgpu.load(source, layout=get_vector_layout(axis), optimized=False)


def broadcast_vector(vector: Array, matrix: Array, axis: int) -> Array:
    return lax.broadcast_in_dim(vector, matrix.shape, [axis])
