"""The fused linear loss: one pass over the vocabulary that gives a loss and both of its gradients.

For a chunk of targets, it computes every depth's logits, the loss, the loss's gradient with respect
to the logits, and the two gradient matmuls. That is three matmuls and one chunk of logits in
memory, and the backward rule only scales the results.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmtp.config.model import Quantization
from jaxmtp.config.schema import Kernel
from jaxmtp.ops.linear_loss.backend import get_logits_dtype, load_backend
from jaxmtp.ops.linear_loss.chunks import ChunkLoop, Gradients, PerTokenLossFn, compute_weighted_sum
from jaxmtp.ops.linear_loss.chunks import LogitsChunk as LogitsChunk
from jaxmtp.ops.linear_loss.chunks import PerTokenLosses as PerTokenLosses
from jaxmtp.ops.linear_loss.vocabulary_axis import VocabularyAxis
from jaxmtp.ops.operands import FP8_FORWARD
from jaxmtp.parallel import sharding
from jaxmtp.platforms.formulation import get_formulation
from jaxmtp.platforms.hardware import Chip

_MAX_CHUNK_BYTES = 2**31


def get_chunk_size(depth_count: int, vocab_size: int, target: Chip | str | None = None) -> int:
    """Returns the default number of targets per chunk."""
    formulation = get_formulation(target)
    max_rows = min(
        formulation.loss_chunk_rows,
        formulation.loss_chunk_rows_per_depth * depth_count,
        _MAX_CHUNK_BYTES // (4 * vocab_size),
    )
    return 1 << (max(1, max_rows // depth_count).bit_length() - 1)


def get_operand_dtype(state_dtype: DTypeLike) -> jnp.dtype:
    """cuBLAS writes float16 logits only from float16 operands, whose range covers unit RMS."""
    use_float16 = state_dtype == jnp.bfloat16 and get_formulation().float16_logits
    return jnp.dtype(jnp.float16 if use_float16 else state_dtype)


@dataclasses.dataclass(frozen=True)
class FusedLinearLoss:
    """Computes Σ weights[name] · terms[name], where terms = terms_fn(logits of states @ readout.T).

    Calling it returns that sum, and all the terms per target. Only the sum is differentiable, and
    only with respect to the states and the readout. Matmuls take operands of `dtype` and
    accumulate in f32. Keep the call outside `jax.checkpoint`, which would run it twice.
    """

    terms_fn: PerTokenLossFn
    dtype: DTypeLike
    kernel: Kernel = "xla"
    chunk_size: int | None = None  # In targets.
    fixed_depths: int = 0  # The number of leading depths whose states get a zero gradient.
    quantization: Quantization = "none"
    # The number of leading readout columns that get a zero gradient. The frozen depths' states
    # must be zero in the other columns.
    frozen_column_count: int = 0
    centers_logits: bool = True  # In 16 bits. The terms must then ignore a shift of each row.

    def __call__(
        self,
        states: Float[Array, "G B T D"],
        readout: Float[Array, "V D"],
        labels: Int[Array, "B T"],
        weights: PerTokenLosses,
    ) -> tuple[Float[Array, ""], PerTokenLosses]:
        # Both gradients are computed in f32. These casts return them in the caller's dtypes.
        states = states.astype(jnp.float32)
        readout = readout.astype(jnp.float32)
        loss, terms = _compute_loss(self, states, readout, labels, jax.lax.stop_gradient(weights))
        return loss, jax.lax.stop_gradient(terms)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_loss(
    loss_op: FusedLinearLoss, *inputs: Any
) -> tuple[Float[Array, ""], PerTokenLosses]:
    return _compute_sharded_loss(loss_op, (False, False), *inputs)[0]


def _compute_loss_forward(
    loss_op: FusedLinearLoss, *inputs: Any
) -> tuple[tuple[Array, PerTokenLosses], Gradients]:
    states, readout = inputs[:2]
    values = jax.tree.map(
        lambda primal: primal.value, inputs, is_leaf=lambda x: isinstance(x, CustomVJPPrimal)
    )
    return _compute_sharded_loss(loss_op, (states.perturbed, readout.perturbed), *values)


def _compute_loss_backward(
    _: FusedLinearLoss, gradients: Gradients, cotangents: Any
) -> tuple[Any, ...]:
    scale = cotangents[0]
    if isinstance(scale, SymbolicZero):
        return None, None, None, None
    return *jax.tree.map(lambda gradient: scale * gradient, gradients), None, None


_compute_loss.defvjp(_compute_loss_forward, _compute_loss_backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.named_scope("vocabulary_pass")
def _compute_sharded_loss(
    loss_op: FusedLinearLoss,
    needs_gradient: tuple[bool, bool],
    states: Float[Array, "G B T D"],
    readout: Float[Array, "V D"],
    labels: Int[Array, "B T"],
    weights: PerTokenLosses,
) -> tuple[tuple[Float[Array, ""], PerTokenLosses], Gradients]:
    """Computes each device's loss with its shard of the readout, and reduces once at the end.

    The `shard_map` is inside the `custom_vjp`, so that autodiff never transposes these sums.
    """
    target_axes = sharding.get_mesh_axes("batch", "length")
    use_fp8 = loss_op.quantization == "fp8"
    vocab_axes = sharding.get_mesh_axes("vocab")
    logits_dtype = get_logits_dtype(FP8_FORWARD if use_fp8 else loss_op.dtype)
    if logits_dtype != jnp.float32 and loss_op.centers_logits:
        # All logits drift by a common offset in training, which would reduce 16-bit precision.
        readout -= readout.mean(0)
    vocab_axis = VocabularyAxis(
        load_backend(loss_op.kernel), len(readout), vocab_axes, logits_dtype
    )
    shard_size = len(readout) // sharding.count_shards("vocab")
    chunk_size = loss_op.chunk_size or get_chunk_size(len(states), shard_size)
    loop = ChunkLoop(
        loss_op.terms_fn,
        vocab_axis,
        chunk_size,
        needs_gradient,
        loss_op.fixed_depths,
        loss_op.frozen_column_count,
        use_fp8,
    )

    def run_on_shard(*inputs: Any) -> tuple[tuple[Array, PerTokenLosses], Gradients]:
        terms, gradients = loop(*inputs)
        loss = compute_weighted_sum(terms, inputs[-1])
        loss, readout_gradient = jax.lax.psum((loss, gradients.readout), target_axes)
        state_gradient = jax.lax.psum(gradients.states, vocab_axes)
        return (loss, terms), Gradients(state_gradient, readout_gradient)

    vocab_spec = sharding.make_partition_spec("vocab")
    depth_spec = sharding.make_partition_spec(None, "batch", "length")
    return sharding.maybe_shard_map(
        run_on_shard,
        in_specs=(
            depth_spec,
            vocab_spec,
            sharding.make_partition_spec("batch", "length"),
            depth_spec,
        ),
        out_specs=((sharding.make_partition_spec(), depth_spec), Gradients(depth_spec, vocab_spec)),
    )(states.astype(loss_op.dtype), readout.astype(loss_op.dtype), labels, weights)
