"""The matmuls of decoding, which have few rows and are limited by reading the weights."""

import functools
import math
import os
from types import ModuleType

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmtp.ops import swiglu
from jaxmtp.ops.decode_kernels import get_decode_kernel
from jaxmtp.ops.norm import ScaledRows
from jaxmtp.parallel import sharding
from jaxmtp.platforms import hardware
from jaxmtp.utils.integers import round_up_to_power_of_two

_CPU_MAX_SKINNY_ROWS = 48


class InferenceLinear(struct.PyTreeNode):
    """A transposed weight matrix, which is contiguous along the contraction."""

    matrix: Float[Array, "*gate_up F D"]
    # The logical axes of the matrix's rows and columns.
    axes: tuple[str | None, str | None] = struct.field(pytree_node=False)

    def multiply(
        self, x: Float[Array, "*rows D"] | ScaledRows, dtype: DTypeLike | None = None
    ) -> Float[Array, "*rows F"]:
        """`x @ matrix.T`. A stacked gate and up matrix gives their SwiGLU."""
        values, row_scale = x if isinstance(x, ScaledRows) else (x, None)
        dtype = dtype or values.dtype
        output_axis, input_axis = self.axes
        contracted_axes = sharding.get_mesh_axes(input_axis)

        def multiply_shard(rows: Array, matrix: Array, row_scale: Array | None) -> Array:
            multiply = _project_swiglu if matrix.ndim == 3 else _project
            return jax.lax.psum(multiply(rows, matrix, row_scale, dtype), contracted_axes)

        flat = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (values, row_scale))
        output = sharding.maybe_shard_map(
            multiply_shard,
            (sharding.make_partition_spec(None, input_axis), self.get_partition_spec(), jax.P()),
            sharding.make_partition_spec(None, output_axis),
        )(flat[0], self.matrix, flat[1])
        return output.reshape(*values.shape[:-1], -1)

    def get_partition_spec(self) -> jax.P:
        return sharding.make_partition_spec(*[None] * (self.matrix.ndim - 2), *self.axes)


def _get_gpu_kernels(x: Float[Array, "N D"], matrix: Array) -> ModuleType | None:
    if get_decode_kernel() != "pallas_gpu":
        return None
    from jaxmtp.ops import skinny_matmul_gpu  # On demand, since it loads Mosaic GPU.

    is_supported = skinny_matmul_gpu.supports_shape(len(x), *matrix.shape[-2:])
    return skinny_matmul_gpu if is_supported else None


def _project_swiglu(
    x: Float[Array, "N D"],
    gate_up: Float[Array, "2 F D"],
    row_scale: Float[Array, "N 1"] | None,
    dtype: DTypeLike,
) -> Float[Array, "N F"]:
    if kernels := _get_gpu_kernels(x, gate_up):
        x = x if row_scale is None else (x * row_scale).astype(dtype)
        return kernels.project_swiglu_skinny(x, gate_up)
    fused = _project(x, gate_up.reshape(-1, x.shape[-1]), row_scale, dtype)
    return swiglu.activate(*jnp.split(fused.astype(jnp.float32), 2, axis=-1)).astype(dtype)


def _project(
    x: Float[Array, "N D"],
    matrix: Float[Array, "F D"],
    row_scale: Float[Array, "N 1"] | None,
    dtype: DTypeLike,
) -> Float[Array, "N F"]:
    product = _multiply_transposed(x, matrix, dtype)
    return product if row_scale is None else (product * row_scale).astype(dtype)


def _multiply_transposed(
    x: Float[Array, "N D"], matrix: Float[Array, "F D"], dtype: DTypeLike
) -> Float[Array, "N F"]:
    if kernels := _get_gpu_kernels(x, matrix):
        return kernels.multiply_skinny(x, matrix, dtype)
    if hardware.get_platform() == "cpu":
        return _multiply_on_cpu(x, matrix).astype(dtype)
    return jnp.matmul(x, matrix.T, preferred_element_type=dtype)


def _multiply_on_cpu(x: Float[Array, "N D"], matrix: Float[Array, "F D"]) -> Float[Array, "N F"]:
    """In float32, since XLA:CPU converts the whole matrix for a bfloat16 result.

    The barriers keep the compiler from rewriting these forms into the usual one.
    """
    multiply = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    barrier = jax.lax.optimization_barrier
    if len(x) == 1:
        # A matrix-vector product runs on one core, and a batch of them on one core each.
        block_count = math.gcd(len(matrix), round_up_to_power_of_two(os.cpu_count() or 1))
        rows = barrier(jnp.broadcast_to(x, (block_count, *x.shape)))
        blocks = matrix.reshape(block_count, -1, x.shape[1])
        return barrier(multiply("bnd,bfd->bnf", rows, blocks)).reshape(1, -1)
    if len(x) <= _CPU_MAX_SKINNY_ROWS:
        # XLA:CPU repacks its right operand on every call, which must not be the weights.
        return barrier(multiply("fd,dn->fn", matrix, barrier(x.T))).T
    return multiply("nd,fd->nf", x, matrix)
