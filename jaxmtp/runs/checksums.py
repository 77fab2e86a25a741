"""Checksums of checkpointed arrays, which Orbax does not store."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from jaxmtp.platforms.compiler import get_reduction_options

MODULUS = 2**32
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)  # Odd, so that multiplication modulo 2**32 is a bijection.


def compute_checksum(tree: PyTree, layer_index: int | None = None) -> int:
    """Depends on every value, and not on the sharding.

    It is a sum modulo `MODULUS` over arrays and over their layers. With `layer_index`, `tree` holds
    that layer of stacked arrays, and the result is that layer's term of the sum.
    """
    hash_arrays = jax.jit(_hash_arrays, compiler_options=get_reduction_options())
    leading_indices = [] if layer_index is None else [np.uint32(layer_index)]
    return int(hash_arrays(jax.tree.leaves(tree), leading_indices))


def _hash_arrays(
    arrays: list[Array], leading_indices: list[UInt32[Array, ""]]
) -> UInt32[Array, ""]:
    total = jnp.uint32(0)
    for array in arrays:
        words = array.view(f"uint{8 * array.itemsize}").astype(jnp.uint32) * _HASH_MULTIPLIER
        indices = jnp.indices(array.shape, jnp.uint32, sparse=True)  # Makes it order-dependent.
        for index in (*leading_indices, *indices):
            words = (words + index) * _HASH_MULTIPLIER
        total += (words ^ (words >> 16)).sum(dtype=jnp.uint32)
    return total
