"""Segment boundaries, the mask of each depth's targets, and the alignment of states by target."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmtp.errors import require


def get_segment_starts(segment_ids: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """The start index of each position's segment. A segment is a run of equal ids, of any value."""
    is_boundary = jnp.diff(segment_ids, axis=-1, prepend=segment_ids[:, :1]) != 0
    return jax.lax.cummax(jnp.where(is_boundary, jnp.arange(segment_ids.shape[-1]), 0), axis=1)


def depth_mask(
    loss_mask: Bool[Array, "B T"], depth: int, segment_ids: Int[Array, "B T"] | None = None
) -> Bool[Array, "K+1 B T"]:
    """The targets of each depth: depth k has none in the first k positions of a document.

    Args:
      loss_mask: Which positions have a next-token loss.
      depth: K, the number of MTP depths.
      segment_ids: A document is a run of equal ids. Without them, each row is one document.
    """
    loss_mask = jnp.asarray(loss_mask, bool)
    position = jnp.arange(loss_mask.shape[-1])
    if segment_ids is not None:
        position = position - get_segment_starts(jnp.asarray(segment_ids))
    return loss_mask & (position >= jnp.arange(depth + 1)[:, None, None])


def align_states(
    states: Float[Array, "K+1 B T D"] | Sequence[Float[Array, "B T D"]],
    segment_ids: Int[Array, "B T"] | None = None,
) -> Float[Array, "K+1 B T D"]:
    """Shifts depth k right by k positions, so that every depth at position t predicts token t + 1.

    The result is zero in the first k positions of a document, which `depth_mask` excludes.

    Args:
      states: The trunk's hidden states, then each head's. Depth k at position t predicts token
        t + k + 1. Its last k positions in each document are discarded, and may have any value.
      segment_ids: A document is a run of equal ids. Without them, each row is one document.
    """
    shapes = [jnp.shape(state) for state in states]
    require(
        len(set(shapes)) == 1 and len(shapes[0]) == 3,
        f"Expected states with one [B, T, D] array per depth, all of one shape, but got {shapes}.",
    )
    if segment_ids is not None:
        require(
            jnp.shape(segment_ids) == shapes[0][:2],
            f"Expected segment_ids of shape {shapes[0][:2]}, but got {jnp.shape(segment_ids)}.",
        )
    shifted = [jnp.roll(states[depth], depth, axis=1) for depth in range(1, len(states))]
    has_target = depth_mask(jnp.ones(shapes[0][:2], bool), len(shifted), segment_ids)
    return jnp.where(has_target[..., None], jnp.stack([states[0], *shifted]), 0)
