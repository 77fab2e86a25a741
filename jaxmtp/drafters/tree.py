"""Builds a draft tree one level at a time, from any drafter's logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmtp.drafters.api import DraftContext, DraftVocabulary, Proposal
from jaxmtp.model.caching import TokenTree
from jaxmtp.ops import sampling

# (depth, the tree so far, its leaf count) -> the logits after each leaf, or one row for them all.
type LogitsFn = Callable[[int, TokenTree, int], Float[Array, "B leaves U"]]


def expand_tree(
    vocabulary: DraftVocabulary, context: DraftContext, token_count: int, compute_logits: LogitsFn
) -> Proposal:
    """A chain is sampled as the trunk is. A tree keeps each level's most probable paths."""
    draft = vocabulary.draft
    slot_count = len(context.last_position)
    choice_count = token_count if vocabulary.tokens is None else len(vocabulary.tokens)
    uniforms = sampling.draw_uniforms(
        context.keys, draft.depth, sampling.count_uniforms(choice_count)
    )
    tree = TokenTree.from_tokens(context.tokens, context.last_position, 1)
    path_scores = jnp.zeros((slot_count, 1))
    level_probs = []
    for depth, width in enumerate(draft.widths, 1):
        leaf_count = path_scores.shape[1]
        logits = compute_logits(depth, tree, leaf_count)
        if not draft.is_chain:
            scores = path_scores[..., None] + jax.nn.log_softmax(logits)
            path_scores, best = jax.lax.top_k(scores.reshape(slot_count, -1), width)
        elif context.sampler.is_greedy:
            best = logits.argmax(-1)
        else:
            level_probs.append(context.sampler.compute_probs(logits[:, 0]))
            best = sampling.sample_tokens(uniforms[:, depth - 1], level_probs[-1])[:, None]
        leaf, choice = jnp.divmod(best, choice_count) if leaf_count > 1 else (0 * best, best)
        tokens = choice if vocabulary.tokens is None else vocabulary.tokens[choice]
        tree = tree.append_level(tokens, tree.tokens.shape[1] - leaf_count + leaf)

    if not level_probs:
        return Proposal(tree)
    probs = jnp.stack(level_probs, axis=1)
    if vocabulary.tokens is not None:
        zeros = jnp.zeros((*probs.shape[:2], token_count))
        probs = zeros.at[..., vocabulary.tokens].set(probs, unique_indices=True)
    return Proposal(tree, probs)
