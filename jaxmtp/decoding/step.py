"""The engine's state, and the device loop that drafts and verifies."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxmtp.config.decoding import DraftConfig
from jaxmtp.config.model import MAX_DRAFT_DEPTH
from jaxmtp.decoding.verification import verify_drafts
from jaxmtp.drafters.api import DraftCache, DraftContext, DraftVocabulary, Proposal
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.model import caching
from jaxmtp.model.caching import RingBuffer, TokenTree, gather_nodes
from jaxmtp.model.inference import InferenceParams
from jaxmtp.model.layers import RotaryEmbedding, apply_block, apply_final_norm
from jaxmtp.ops.cached_attention.api import KVCache
from jaxmtp.ops.sampling import Sampler

MAX_ROUNDS = 32  # In one call of `run_rounds`.
NO_TOKEN = -1
_PREFIX_SIZES = (2, 4, 8)  # Of a chain that a confidence cutoff has shortened, in nodes.
# The same for every draft, so that a state can continue without one.
_TOKEN_HISTORY_LENGTH = 4 * MAX_DRAFT_DEPTH


class RequestArrays(NamedTuple):
    """The settings of B requests."""

    sampler: Sampler
    streams: UInt32[Array, "B 2"]  # The seed and the index, which together are a Threefry key.
    max_position: Int[Array, " B"]  # 0 in an empty slot.
    stop_tokens: Int[Array, " stops"]

    def make_keys(self, position: Int[Array, " B"], is_drafter: bool = False) -> PRNGKeyArray:
        keys = jax.random.wrap_key_data(self.streams, impl="threefry2x32")
        return jax.vmap(jax.random.fold_in)(keys, 2 * position + is_drafter)

    def is_stop_token(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return (tokens[..., None] == self.stop_tokens).any(-1)


class Caches(NamedTuple):
    trunk: list[KVCache]
    features: RingBuffer | None = None  # The drafter's inputs.
    drafter: DraftCache = None


class Sequences(NamedTuple):
    tokens: RingBuffer
    last_position: Int[Array, " B"]  # The trunk has run all the tokens before it.
    is_stopped: Bool[Array, " B"]

    def get_active(self, requests: RequestArrays) -> Bool[Array, " B"]:
        return ~self.is_stopped & (self.last_position < requests.max_position)


class DecodeState(NamedTuple):
    sequences: Sequences
    caches: Caches


def init_state(
    weights: InferenceParams, draft: DraftConfig, slot_count: int, capacity: int
) -> DecodeState:
    config = weights.config
    sequences = Sequences(
        RingBuffer(jnp.zeros((slot_count, _TOKEN_HISTORY_LENGTH), jnp.int32)),
        jnp.zeros(slot_count, jnp.int32),
        jnp.ones(slot_count, bool),
    )
    trunk = [caching.create_kv_cache(config, slot_count, capacity, weights.dtype)] * config.layers
    if not draft.depth:
        return DecodeState(sequences, Caches(trunk))
    features = jnp.zeros((slot_count, draft.history_length, config.width), weights.dtype)
    draft_cache = create_drafter(config).init_cache(draft, slot_count, capacity, weights.dtype)
    return DecodeState(sequences, Caches(trunk, RingBuffer(features), draft_cache))


def run_rounds(
    state: DecodeState,
    weights: InferenceParams,
    vocabulary: DraftVocabulary,
    requests: RequestArrays,
    limits: Int[Array, "2"],
) -> tuple[DecodeState, Int[Array, "rounds B K+1"]]:
    """Returns the tokens that each round added, padded with `NO_TOKEN`.

    `limits` has the maximum number of rounds, and the number of active slots below which to return
    after a round. It also returns if no slot is active, or if one has filled the cache.
    """
    draft = vocabulary.draft
    last_start = state.caches.trunk[0].capacity - draft.node_count

    def should_continue(carry: tuple[DecodeState, Array, Array]) -> Bool[Array, ""]:
        (sequences, _), _, count = carry
        is_active = sequences.get_active(requests)
        min_active = jnp.where(count > 0, limits[1], 1)
        is_full = is_active & (sequences.last_position > last_start)
        return (count < limits[0]) & (is_active.sum() >= min_active) & ~is_full.any()

    def run_round(carry: tuple[DecodeState, Array, Array]) -> tuple[DecodeState, Array, Array]:
        state, output, count = carry
        state, tokens = _run_round(state, weights, vocabulary, requests)
        return state, jax.lax.dynamic_update_index_in_dim(output, tokens, count, 0), count + 1

    shape = MAX_ROUNDS, len(requests.max_position), draft.depth + 1
    initial = state, jnp.full(shape, NO_TOKEN, jnp.int32), jnp.int32(0)
    return jax.lax.while_loop(should_continue, run_round, initial)[:2]


def _run_round(
    state: DecodeState,
    weights: InferenceParams,
    vocabulary: DraftVocabulary,
    requests: RequestArrays,
) -> tuple[DecodeState, Int[Array, "B K+1"]]:
    sequences, caches = state
    draft = vocabulary.draft
    # An inactive slot runs at the start of its cache, where attention reads almost nothing.
    is_active = sequences.get_active(requests)
    root = jnp.where(is_active, sequences.last_position, 1)
    proposal = Proposal(TokenTree.from_tokens(sequences.tokens, root, 1))
    draft_cache = None
    if caches.features:
        keys = requests.make_keys(root, is_drafter=True)
        context = DraftContext(sequences.tokens, caches.features, root, requests.sampler, keys)
        proposal, draft_cache = create_drafter(weights.config).propose(
            weights, vocabulary, caches.drafter, context
        )
    tree = proposal.tree
    if proposal.node_count is None:
        logits, features, trunk = _run_trunk(weights, caches.trunk, tree)
    else:
        node_count = jnp.where(is_active, proposal.node_count, 0).max()
        logits, features, trunk = _run_trunk_on_prefix(weights, caches.trunk, tree, node_count)
    last_node, token = verify_drafts(requests.sampler, requests.make_keys(root), proposal, logits)

    levels = jnp.arange(draft.depth + 1)
    indices = root[:, None] + levels
    accepted_count = last_node
    tokens = tree.tokens
    if not draft.is_chain:
        # The accepted node at each level. Entries after the last accepted level are arbitrary.
        node_levels = jnp.array(draft.levels)
        is_on_path = gather_nodes(tree.ancestor_mask, last_node[:, None])
        path = (is_on_path & (node_levels == levels[:, None])).argmax(-1)
        trunk = [cache.move_entries(root[:, None] + path, indices) for cache in trunk]
        accepted_count = node_levels[last_node]
        tokens = gather_nodes(tokens, path)
        features = gather_nodes(features, path)
    tokens = jnp.where(levels < accepted_count[:, None], jnp.roll(tokens, -1, 1), token[:, None])
    sequences, tokens = _append_tokens(sequences, requests, tokens, accepted_count + 1)
    features_ring = caches.features and caches.features.write(indices, features)
    return DecodeState(sequences, Caches(trunk, features_ring, draft_cache)), tokens


def _run_trunk_on_prefix(
    weights: InferenceParams, caches: list[KVCache], tree: TokenTree, node_count: Int[Array, ""]
) -> tuple[Float[Array, "B R V"], Float[Array, "B R D"], list[KVCache]]:
    """Runs at least the first `node_count` nodes. The others' logits and features are zero."""
    full_size = tree.tokens.shape[1]
    # Each size is a separately compiled copy of the trunk.
    sizes = [size for size in _PREFIX_SIZES if size < full_size]

    def run_prefix(size: int, caches: list[KVCache]) -> Any:
        *outputs, caches = _run_trunk(weights, caches, tree.truncate(size))
        padding = (0, 0), (0, full_size - size), (0, 0)
        return *(jnp.pad(output, padding) for output in outputs), caches

    branches = [functools.partial(run_prefix, size) for size in (*sizes, full_size)]
    return jax.lax.switch((jnp.array(sizes) < node_count).sum(), branches, caches)


@jax.named_scope("trunk")
def _run_trunk(
    weights: InferenceParams, caches: list[KVCache], tree: TokenTree
) -> tuple[Float[Array, "B R V"], Float[Array, "B R D"], list[KVCache]]:
    """Returns the logits, the drafter's features, and the updated caches."""
    config = weights.config
    rotary = RotaryEmbedding.create(tree.positions, config)
    x = weights.embed_tokens(tree.tokens)
    outputs = []
    updated = []
    for block, cache in zip(weights.blocks, caches, strict=True):
        (x, _), cache = caching.apply_cached_layer(
            apply_block, config, block, cache, tree, rotary, x
        )
        outputs.append(x)
        updated.append(cache)
    states, _ = apply_final_norm(config, weights.parts["final_norm"], x)
    drafter = create_drafter(config)
    taps = [outputs[layer] for layer in drafter.tapped_layers]
    features = drafter.extract_features(weights.parts, states, taps)
    return weights.compute_logits(states), features, updated


def _append_tokens(
    sequences: Sequences,
    requests: RequestArrays,
    tokens: Int[Array, "B R"],
    count: Int[Array, " B"],
) -> tuple[Sequences, Int[Array, "B R"]]:
    """Adds the first `count` of `tokens`, or fewer if the sequence ends, and masks the others."""
    steps = jnp.arange(1, tokens.shape[1] + 1)
    positions = sequences.last_position[:, None] + steps
    is_end = requests.is_stop_token(tokens) | (positions >= requests.max_position[:, None])
    steps_to_end = jnp.where(is_end, steps, len(steps) + 1).min(-1)
    count = jnp.where(sequences.get_active(requests), jnp.minimum(count, steps_to_end), 0)
    sequences = Sequences(
        sequences.tokens.write(positions, tokens),
        sequences.last_position + count,
        sequences.is_stopped | (count == steps_to_end),
    )
    return sequences, jnp.where(steps <= count[:, None], tokens, NO_TOKEN)
