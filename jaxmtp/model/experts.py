"""A dropless mixture of experts, and the loss that keeps their loads even."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import Kernel
from jaxmtp.ops.grouped_matmul.api import grouped_matmul, select_backend
from jaxmtp.parallel import sharding

# With sharded experts, the row buffers have this multiple of the mean load. A device whose load is
# higher switches to buffers with a row for every choice, so no token is dropped.
_CAPACITY_FACTOR = 2

type _Matrices = tuple[Float[Array, "E D F"], Float[Array, "E D F"], Float[Array, "E F D"]]


class Routing(NamedTuple):
    probs: Float[Array, "*layers B T E"]  # The router's softmax.
    expert_indices: Int[Array, "*layers B T A"]


class _Dispatch(NamedTuple):
    """Indices between tokens and rows. A row is one (token, expert) choice, sorted by expert."""

    token_of_row: Int[Array, " N"]
    row_of_choice: Int[Array, "tokens A"]
    is_local: Bool[Array, "tokens A"]  # Whether the chosen expert is on this device.


def apply_experts(
    config: ModelConfig, weights: dict[str, Array], x: Float[Array, "B T D"], kernel: Kernel = "xla"
) -> tuple[Float[Array, "B T D"], Routing]:
    """Sums each token's top experts, weighted by their router probabilities.

    `weights` has router [D, E], expert_gate and expert_up [E, D, F], and expert_down [E, F, D].
    """
    # In f32, since rounding the logits changes which experts run.
    router = weights["router"].astype(jnp.float32)
    probabilities = jax.nn.softmax(jnp.matmul(x, router, precision="highest"))
    top_probs, expert_indices = jax.lax.top_k(probabilities, config.experts.active)
    if config.experts.renormalize:
        top_probs /= top_probs.sum(-1, keepdims=True)

    gate, up, down = (weights[f"expert_{name}"].astype(x.dtype) for name in ("gate", "up", "down"))
    token_spec = sharding.make_partition_spec("batch", "length")
    input_spec = sharding.make_partition_spec("experts", None, "ffn")
    output_spec = sharding.make_partition_spec("experts", "ffn")
    apply_sharded = sharding.maybe_shard_map(
        functools.partial(
            _apply_expert_shard,
            kernel,
            sharding.get_mesh_axes("experts"),
            sharding.get_mesh_axes("ffn"),
        ),
        in_specs=(token_spec, token_spec, token_spec, (input_spec, input_spec, output_spec)),
        out_specs=token_spec,
    )
    y = apply_sharded(x, expert_indices, top_probs, (gate, up, down))
    return y, Routing(probabilities, expert_indices)


@jax.named_scope("experts")
def _apply_expert_shard(
    kernel: Kernel,
    expert_axes: tuple[str, ...],
    ffn_axes: tuple[str, ...],
    x: Float[Array, "B T D"],
    expert_indices: Int[Array, "B T A"],
    routing_weights: Float[Array, "B T A"],
    matrices: _Matrices,
) -> Float[Array, "B T D"]:
    """Runs this device's experts on the tokens of every device along `expert_axes`."""
    if not expert_axes:
        return jax.lax.psum(
            _apply_local_experts(
                kernel, expert_indices.size, x, expert_indices, routing_weights, matrices
            ),
            ffn_axes,
        )

    capacity = _CAPACITY_FACTOR * expert_indices.size
    expert_count = len(matrices[0])
    x, expert_indices, routing_weights = jax.lax.all_gather(
        (x, expert_indices, routing_weights), expert_axes, tiled=True
    )
    expert_indices -= jax.lax.axis_index(expert_axes) * expert_count
    is_local = (expert_indices >= 0) & (expert_indices < expert_count)
    operands = x, jnp.where(is_local, expert_indices, expert_count), routing_weights, matrices
    if capacity < expert_indices.size:
        # Without remat, either branch would write the other's residuals, filled with zeros.
        branches = (
            jax.checkpoint(functools.partial(_apply_local_experts, kernel, row_count))
            for row_count in (capacity, expert_indices.size)
        )
        y = jax.lax.cond(is_local.sum() <= capacity, *branches, *operands)
    else:
        y = _apply_local_experts(kernel, expert_indices.size, *operands)
    return jax.lax.psum_scatter(jax.lax.psum(y, ffn_axes), expert_axes, tiled=True)


def _apply_local_experts(
    kernel: Kernel,
    row_count: int,
    x: Float[Array, "B T D"],
    expert_indices: Int[Array, "B T A"],
    routing_weights: Float[Array, "B T A"],
    matrices: _Matrices,
) -> Float[Array, "B T D"]:
    """Sums the chosen experts' outputs, weighted by `routing_weights`.

    `expert_indices` is E for another device's expert. At most `row_count` of its entries may be
    below E.
    """
    gate_matrices, up_matrices, down_matrices = matrices
    expert_count = len(gate_matrices)
    experts = expert_indices.reshape(-1, expert_indices.shape[-1])
    order = jnp.argsort(experts.ravel())
    choice_of_row = order[:row_count]
    row_of_choice = jnp.argsort(order).reshape(experts.shape)
    is_local = experts < expert_count
    sizes = (experts.reshape(-1, 1) == jnp.arange(expert_count)).sum(0)

    dispatch = _Dispatch(choice_of_row // experts.shape[1], row_of_choice, is_local)
    rows = _dispatch_tokens(x.reshape(-1, x.shape[-1]), dispatch)
    # Each routing weight is dispatched like a token of width 1 that has one choice.
    weight_dispatch = _Dispatch(
        choice_of_row, row_of_choice.reshape(-1, 1), is_local.reshape(-1, 1)
    )
    row_weights = _dispatch_tokens(routing_weights.reshape(-1, 1), weight_dispatch)

    backend = select_backend(rows, gate_matrices, kernel)
    gate = grouped_matmul(rows, gate_matrices, sizes, backend)
    up = grouped_matmul(rows, up_matrices, sizes, backend)
    # Scaling before the last matmul means that the backward pass does not need its output.
    outputs = grouped_matmul(
        _apply_scaled_swiglu(gate, up, row_weights), down_matrices, sizes, backend
    )
    return _combine_rows(outputs, dispatch).reshape(x.shape)


@jax.checkpoint  # Saves the inputs, and no f32 intermediates.
def _apply_scaled_swiglu(
    gate: Float[Array, "N F"], up: Float[Array, "N F"], scales: Float[Array, "N 1"]
) -> Float[Array, "N F"]:
    return (jax.nn.silu(gate.astype(jnp.float32)) * up * scales).astype(gate.dtype)


@jax.custom_vjp
def _dispatch_tokens(x: Float[Array, "tokens D"], dispatch: _Dispatch) -> Float[Array, "N D"]:
    """Copies each token to its rows."""
    return x[dispatch.token_of_row]


@jax.custom_vjp
def _combine_rows(rows: Float[Array, "N D"], dispatch: _Dispatch) -> Float[Array, "tokens D"]:
    """Sums each token's rows in f32, except those in no group."""
    # XLA fuses a sum of gathers into one kernel, but materializes a gather that feeds a reduction.
    total = jnp.zeros((), jnp.float32)
    for indices, is_local in zip(dispatch.row_of_choice.T, dispatch.is_local.T, strict=True):
        total += jnp.where(is_local[:, None], rows[jnp.where(is_local, indices, 0)], 0)
    return total.astype(rows.dtype)


# Each is the other's transpose, so the backward pass needs no scatter-add and is deterministic.
_dispatch_tokens.defvjp(
    lambda x, dispatch: (_dispatch_tokens(x, dispatch), dispatch),
    lambda dispatch, cotangent: (_combine_rows(cotangent, dispatch), None),
)
_combine_rows.defvjp(
    lambda rows, dispatch: (_combine_rows(rows, dispatch), dispatch),
    lambda dispatch, cotangent: (_dispatch_tokens(cotangent, dispatch), None),
)


def compute_load_balancing_loss(
    routing: Routing, mask: Bool[Array, "B T"], sequence_count: ArrayLike
) -> tuple[Float[Array, ""], Float[Array, "layers E"]]:
    """E Σ f_e P_e, which is 1 when loads are even, and the loads f. Both are means over sequences.

    f_e is the fraction of a sequence's choices that go to expert e, and P_e its mean probability,
    over the targets in `mask`. `sequence_count` counts the global batch's that have any. Taken for
    each sequence, the loss does not depend on how a batch is split.
    """
    count = routing.probs.shape[-1]
    weights = (mask / jnp.maximum(mask.sum(-1, keepdims=True), 1))[..., None]
    loads = (weights * jax.nn.one_hot(routing.expert_indices, count).mean(-2)).sum(-2)
    mean_probs = (weights * routing.probs).sum(-2)
    sequence_count = jnp.maximum(sequence_count, 1)
    return count * (loads * mean_probs).sum((1, 2)).mean() / sequence_count, loads.sum(
        1
    ) / sequence_count
