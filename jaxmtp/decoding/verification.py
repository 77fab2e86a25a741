"""Verifies a draft tree, so that the output has the trunk's distribution."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmtp.drafters.api import Proposal
from jaxmtp.model.caching import TokenTree, gather_nodes
from jaxmtp.ops.sampling import Sampler, count_uniforms, draw_uniforms, sample_tokens


@jax.named_scope("verify")
def verify_drafts(
    sampler: Sampler, keys: PRNGKeyArray, proposal: Proposal, logits: Float[Array, "B N V"]
) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
    """Returns the last accepted node, and the trunk's token after it.

    A draft x that was drawn from p is accepted with probability min(1, q(x) / p(x)), and a
    rejection is followed by a sample from max(q − p, 0). A top-k draft has p(x) = 1. Siblings then
    exclude each other, which is the same as sampling q and descending on a match.
    """
    tree = proposal.tree
    batch_indices = jnp.arange(len(logits))
    parents = tree.parents - tree.start[:, None]  # As node indices. The root's is -1.
    nodes = jnp.arange(logits.shape[1])
    is_proposed = True if proposal.node_count is None else nodes < proposal.node_count[:, None]
    if sampler.is_greedy:
        greedy_tokens = logits.argmax(-1)
        is_match = tree.tokens == gather_nodes(greedy_tokens, parents)
        last_node = _find_last_accepted(tree, is_proposed & is_match)
        return last_node, greedy_tokens[batch_indices, last_node]

    q = sampler.compute_probs(logits)
    uniforms = draw_uniforms(keys, len(nodes) + count_uniforms(logits.shape[-1]))
    node_uniforms, token_uniforms = jnp.split(uniforms, [len(nodes)], axis=-1)
    if len(nodes) == 1:
        return jnp.zeros_like(batch_indices), sample_tokens(token_uniforms, q[:, 0])
    acceptance_probs = q[batch_indices[:, None], parents, tree.tokens]
    if proposal.probs is not None:
        acceptance_probs /= proposal.probs[batch_indices[:, None], parents, tree.tokens]
    is_previous_sibling = (parents[:, None] == parents[..., None]) & (nodes < nodes[:, None])
    cumulative_probs = jnp.where(is_previous_sibling, acceptance_probs[:, None], 0).sum(-1)
    uniform_samples = gather_nodes(node_uniforms, parents)
    last_node = _find_last_accepted(
        tree,
        is_proposed
        & (cumulative_probs <= uniform_samples)
        & (uniform_samples < cumulative_probs + acceptance_probs),
    )

    q = q[batch_indices, last_node]
    is_rejected = is_proposed & (parents == last_node[:, None])
    if proposal.probs is None:
        p = (
            jnp.zeros_like(q)
            .at[batch_indices[:, None], tree.tokens]
            .add(is_rejected.astype(q.dtype))
        )
    else:
        p = gather_nodes(proposal.probs, last_node[:, None])[:, 0] * is_rejected.any(
            -1, keepdims=True
        )
    residual = jnp.maximum(q - p, 0)
    # If the residual is zero, only rounding can have rejected the draft.
    return last_node, sample_tokens(
        token_uniforms, jnp.where(residual.any(-1, keepdims=True), residual, q)
    )


def _find_last_accepted(tree: TokenTree, is_accepted: Bool[Array, "B N"]) -> Int[Array, " B"]:
    """The last node that is accepted together with all its ancestors. The root always is."""
    accepted = (is_accepted[:, None, 1:] | ~tree.ancestor_mask[..., 1:]).all(-1)
    return jnp.where(accepted, jnp.arange(accepted.shape[1]), 0).max(-1)
