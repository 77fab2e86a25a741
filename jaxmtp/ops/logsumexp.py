"""The log-sum-exp of each row, in one read where memory bandwidth is the cost."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmtp.platforms.formulation import get_formulation, prevent_fusion

type _Partial = tuple[Array, Array]  # A maximum, and the sum of exp(value - maximum).


def logsumexp(values: Float[Array, "*rows V"]) -> Float[Array, "*rows"]:
    if get_formulation().online_logsumexp:
        return _reduce_online(values)
    return jax.nn.logsumexp(values, axis=-1)


@jax.custom_jvp
def _reduce_online(values: Float[Array, "*rows V"]) -> Float[Array, "*rows"]:
    identity = jnp.finfo(values.dtype).min, jnp.zeros((), values.dtype)
    partials = values, jnp.ones_like(values)
    row_max, sum_exp = jax.lax.reduce(partials, identity, _merge, (values.ndim - 1,))
    return prevent_fusion(row_max + jnp.log(sum_exp))


@_reduce_online.defjvp
def _differentiate(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = _reduce_online(*primals)
    return result, (jnp.exp(primals[0] - result[..., None]) * tangents[0]).sum(-1)


def _merge(left: _Partial, right: _Partial) -> _Partial:
    rescale = jnp.exp(-jnp.abs(left[0] - right[0]))
    total = jnp.where(
        left[0] > right[0], left[1] + rescale * right[1], right[1] + rescale * left[1]
    )
    return jnp.maximum(left[0], right[0]), total
