"""Runs the layers with a KV cache: on packed prompts to fill it, and on a tree of new tokens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxmtp.config.model import ModelConfig
from jaxmtp.model.layers import RotaryEmbedding
from jaxmtp.ops.attention.api import compute_prefill_attention
from jaxmtp.ops.cached_attention.api import KVCache, attend_cache


class RingBuffer(NamedTuple):
    """Each slot's values at its latest W indices. Index i is stored at i mod W."""

    values: Shaped[Array, "B W *features"]

    def read(self, indices: Int[Array, "B R"]) -> Shaped[Array, "B R *features"]:
        return gather_nodes(self.values, indices % self.values.shape[1])

    def write(self, indices: Int[Array, "B R"], values: Shaped[Array, "B R *features"]) -> Self:
        return self._scatter(jnp.arange(len(indices))[:, None], indices, values)

    def insert(
        self,
        packed: Self,
        slots: Int[Array, " P"],
        indices: Int[Array, " P"],
        lengths: Int[Array, " P"],
    ) -> Self:
        """As `KVCache.insert`, for the last W indices below each prompt's length."""
        is_recent = indices >= lengths - self.values.shape[1]
        return self._scatter(jnp.where(is_recent, slots, -1), indices, packed.values[0])

    def _scatter(self, slots: Array, indices: Array, values: Array) -> Self:
        indexer = self.values.at[slots, indices % self.values.shape[1]]
        return type(self)(
            indexer.set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)
        )


def is_cache(node: object) -> bool:
    return isinstance(node, KVCache | RingBuffer)


def create_kv_cache(
    config: ModelConfig, slot_count: int, capacity: int, dtype: DTypeLike
) -> KVCache:
    return KVCache.create_empty(slot_count, config.kv_head_count, capacity, config.head_dim, dtype)


def gather_nodes(
    array: Shaped[Array, "B S *features"], indices: Int[Array, "B R"]
) -> Shaped[Array, "B R *features"]:
    return jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))(array, indices)


class TokenTree(NamedTuple):
    """R new tokens for each slot, which the cache stores at consecutive indices from `start`."""

    start: Int[Array, " B"]
    tokens: Int[Array, "B R"]
    positions: Int[Array, "B R"]  # In the sequence. Siblings share one.
    parents: Int[Array, "B R"]  # The cache index of each node's parent.
    ancestor_mask: Bool[Array, "B R R"]  # [b, i, j]: whether node j is node i or its ancestor.

    @classmethod
    def from_tokens(cls, tokens: RingBuffer, start: Int[Array, " B"], count: int) -> Self:
        """A chain of the `count` tokens from position `start`."""
        indices = start[:, None] + jnp.arange(count)
        causal = jnp.broadcast_to(jnp.tri(count, dtype=bool), (len(start), count, count))
        return cls(start, tokens.read(indices), indices, indices - 1, causal)

    @property
    def indices(self) -> Int[Array, "B R"]:
        return self.start[:, None] + jnp.arange(self.tokens.shape[1])

    def append_nodes(self, new_nodes: Self) -> Self:
        """Appends `new_nodes` as descendants of all the existing nodes."""
        node_count = self.tokens.shape[1]
        new_node_count = new_nodes.tokens.shape[1]
        old_mask = jnp.pad(self.ancestor_mask, ((0, 0), (0, 0), (0, new_node_count)))
        new_mask = jnp.pad(
            new_nodes.ancestor_mask, ((0, 0), (0, 0), (node_count, 0)), constant_values=True
        )
        pairs = zip((*self[1:4], old_mask), (*new_nodes[1:4], new_mask), strict=True)
        return type(self)(self.start, *(jnp.concatenate(pair, axis=1) for pair in pairs))

    def append_level(self, tokens: Int[Array, "B W"], parent_nodes: Int[Array, "B W"]) -> Self:
        """Appends `tokens` as children of `parent_nodes`, which are in the deepest level."""
        slot_count, width = tokens.shape
        node_count = self.tokens.shape[1]
        identity_mask = jnp.broadcast_to(jnp.eye(width, dtype=bool), (slot_count, width, width))
        positions = jnp.broadcast_to(self.positions[:, -1:] + 1, tokens.shape)
        parents = self.start[:, None] + parent_nodes
        tree = self.append_nodes(type(self)(self.start, tokens, positions, parents, identity_mask))
        ancestors = gather_nodes(self.ancestor_mask, parent_nodes)
        return tree._replace(
            ancestor_mask=tree.ancestor_mask.at[:, node_count:, :node_count].set(ancestors)
        )

    def truncate(self, node_count: int) -> Self:
        nodes = (array[:, :node_count] for array in self[1:4])
        return type(self)(self.start, *nodes, self.ancestor_mask[:, :node_count, :node_count])  # type: ignore[call-arg]

    def shift_back(self, distance: int) -> Self:
        """The same tree in a cache that omits the first `distance` positions."""
        positions = self.positions - distance
        mask = self.ancestor_mask & (positions >= 0)[:, None]
        return type(self)(
            self.start - distance, self.tokens, positions, self.parents - distance, mask
        )


class PackedPrompts(NamedTuple):
    """Prompts that are concatenated into one row. Padding follows the last."""

    tokens: Int[Array, "1 P"]
    positions: Int[Array, "1 P"]  # In each token's own prompt.
    segment_starts: Int[Array, "1 P"] | None  # None for a single prompt.


# Jitted, so that the trunk's layers are traced once and not once each.
@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_cached_layer(
    apply_layer: Callable[..., Any],
    config: ModelConfig,
    weights: Any,
    cache: KVCache,
    tree: TokenTree,
    rotary: RotaryEmbedding,
    *inputs: Float[Array, "B R D"],
) -> tuple[Any, KVCache]:
    """Calls `apply_block` or `apply_head` on `tree`'s nodes, and adds them to `cache`."""

    def attend(query: Array, key: Array, value: Array) -> Array:
        nonlocal cache
        output, cache = attend_cache(query, key, value, cache, tree.start, tree.ancestor_mask)
        return output

    outputs = apply_layer(config, weights, attend, rotary, *inputs)
    return outputs, cache


def apply_packed_layer(
    apply_layer: Callable[..., Any],
    config: ModelConfig,
    weights: Any,
    prompts: PackedPrompts,
    *inputs: Float[Array, "1 P D"],
) -> tuple[Any, KVCache]:
    """Calls `apply_block` or `apply_head` on `prompts`, and returns their keys and values too."""
    caches = []

    def attend(query: Array, key: Array, value: Array) -> Array:
        caches.append(KVCache.from_projections(key, value))
        return compute_prefill_attention(query, key, value, prompts.segment_starts)

    rotary = RotaryEmbedding.create(prompts.positions, config)
    outputs = apply_layer(config, weights, attend, rotary, *inputs)
    return outputs, caches[0]
