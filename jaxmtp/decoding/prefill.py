"""The device programs that run packed prompts, and insert them into slots.

The engine calls one small program per layer, so a new prompt length compiles quickly.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmtp.config.decoding import DraftConfig
from jaxmtp.config.model import ModelConfig
from jaxmtp.decoding.step import Caches, RequestArrays, Sequences
from jaxmtp.decoding.verification import verify_drafts
from jaxmtp.drafters.api import Proposal
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.model.caching import PackedPrompts, RingBuffer, TokenTree, apply_packed_layer
from jaxmtp.model.inference import InferenceParams
from jaxmtp.model.layers import apply_block, apply_final_norm
from jaxmtp.model.weights import BlockWeights
from jaxmtp.ops.cached_attention.api import KVCache


class Destinations(NamedTuple):
    """Where each packed token goes. Its slot is -1 if its prompt is not being inserted."""

    slots: Int[Array, " P"]
    positions: Int[Array, " P"]
    prompt_lengths: Int[Array, " P"]


def embed_prompts(weights: InferenceParams, tokens: Int[Array, "1 P"]) -> Float[Array, "1 P D"]:
    return weights.embed_tokens(tokens)


def run_block(
    block: BlockWeights, prompts: PackedPrompts, x: Float[Array, "1 P D"], config: ModelConfig
) -> tuple[Float[Array, "1 P D"], KVCache]:
    (x, _), cache = apply_packed_layer(apply_block, config, block, prompts, x)
    return x, cache


def run_drafter(
    weights: InferenceParams,
    prompts: PackedPrompts,
    x: Float[Array, "1 P D"],
    taps: list[Float[Array, "1 P D"]],
    draft: DraftConfig,
) -> Caches:
    drafter = create_drafter(weights.config)
    states, _ = apply_final_norm(weights.config, weights.parts["final_norm"], x)
    features = drafter.extract_features(weights.parts, states, taps)
    return Caches([], RingBuffer(features), drafter.prefill(weights, draft, prompts, features))


def sample_first_tokens(
    weights: InferenceParams,
    prompts: PackedPrompts,
    x: Float[Array, "1 P D"],
    last_indices: Int[Array, " B"],
    requests: RequestArrays,
) -> Int[Array, " B"]:
    """Samples the token after each prompt. `last_indices` locates their last tokens in `x`."""
    states, _ = apply_final_norm(weights.config, weights.parts["final_norm"], x[0, last_indices])
    positions = prompts.positions[0, last_indices]
    root = TokenTree.from_tokens(RingBuffer(jnp.zeros_like(positions[:, None])), positions, 1)
    logits = weights.compute_logits(states[:, None])
    return verify_drafts(requests.sampler, requests.make_keys(positions), Proposal(root), logits)[1]


def insert_cache[T: (KVCache, RingBuffer)](cache: T, packed: T, destinations: Destinations) -> T:
    if isinstance(cache, KVCache):
        return cache.insert(packed, destinations.slots, destinations.positions)
    return cache.insert(packed, *destinations)


def insert_sequences(
    sequences: Sequences,
    tokens: Int[Array, "1 P"],
    destinations: Destinations,
    first_tokens: Int[Array, " B"],
    prompt_indices: Int[Array, " B"],
    prompt_lengths: Int[Array, " B"],
    stop_tokens: Int[Array, " stops"],
) -> Sequences:
    """Starts prompt `prompt_indices[b]` of the pack in slot b, unless that is -1."""
    is_new = prompt_indices >= 0
    last_position = jnp.where(is_new, prompt_lengths, sequences.last_position)
    history = sequences.tokens.insert(RingBuffer(tokens), *destinations)
    last_token = history.read(last_position[:, None])[:, 0]
    last_token = jnp.where(is_new, first_tokens[prompt_indices], last_token)
    return Sequences(
        history.write(last_position[:, None], last_token[:, None]),
        last_position,
        jnp.where(is_new, jnp.isin(last_token, stop_tokens), sequences.is_stopped),
    )
