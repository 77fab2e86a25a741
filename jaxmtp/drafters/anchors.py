"""Where a block drafter's training blocks start, and which of their rows have targets.

An anchor is the index in `inputs` of a block's first token. Draft k of the block at a has the
label, the teacher and the previous token of position a + k.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxmtp.data.batches import Batch
from jaxmtp.model.caching import gather_nodes


def sample_anchors(batch: Batch, count: int, key: PRNGKeyArray) -> Int[Array, "B A"]:
    """Draws uniformly, without replacement, and pads with -1 if too few positions are eligible."""
    scores = jnp.where(_mark_eligible(batch), jax.random.uniform(key, batch.inputs.shape), -1)
    best_scores, anchors = jax.lax.top_k(scores, count)
    return jnp.where(best_scores >= 0, anchors, -1)


def get_draft_positions(batch: Batch, depth: int) -> Int[Array, "B A K"]:
    assert batch.anchors is not None, "Call sample_targets first."
    return batch.anchors[..., None] + jnp.arange(depth)


def get_draft_mask(batch: Batch, depth: int) -> Bool[Array, "B A K"]:
    """A draft has a target while every label so far in its block is a target in one document."""
    positions = get_draft_positions(batch, depth)
    in_range = (positions >= 0) & (positions < batch.inputs.shape[1])
    return jnp.logical_and.accumulate(
        in_range & gather_nodes(_mark_eligible(batch), positions), axis=-1
    )


def _mark_eligible(batch: Batch) -> Bool[Array, "B T"]:
    """The positions whose input and label are both targets, as in decoding."""
    continues = batch.loss_mask[:, :-1]
    if batch.segment_ids is not None:
        continues &= jnp.diff(batch.segment_ids) == 0
    return batch.loss_mask & jnp.pad(continues, ((0, 0), (1, 0)))
