"""The MTP heads as a drafter. Each head adds one level to a tree of drafts.

Row i of sequential head k reads row i of the previous depth and token i + k, and its cache is
indexed by row. Row i of a parallel head reads only the trunk's row i.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxmtp.config.decoding import DraftConfig
from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import Objective
from jaxmtp.data.batches import Batch
from jaxmtp.drafters.api import (
    DraftContext,
    Drafter,
    DraftVocabulary,
    LossOptions,
    Metrics,
    Proposal,
    TrainingShape,
    TrunkOutput,
)
from jaxmtp.drafters.tree import expand_tree
from jaxmtp.errors import require
from jaxmtp.model import caching
from jaxmtp.model.caching import PackedPrompts, RingBuffer, TokenTree
from jaxmtp.model.inference import InferenceParams
from jaxmtp.model.layers import RotaryEmbedding, apply_head
from jaxmtp.model.masks import align_states, depth_mask
from jaxmtp.model.parameters import get_head_name
from jaxmtp.model.trunk import call_layer
from jaxmtp.model.weights import Weights
from jaxmtp.objectives.custom import compute_objective_loss
from jaxmtp.ops.cached_attention.api import KVCache
from jaxmtp.parallel import sharding

# (apply_layer, weights, *inputs) -> outputs. It supplies causal attention and the positions.
type LayerRunner = Callable[..., Any]

_CANDIDATES = ("1", "2", "3", "2,2,1", "4,4,4,3", "6,6,6,5,4,4", "10,10,10,8,8,6,6,5")


class HeadCache(NamedTuple):
    attention: KVCache
    outputs: RingBuffer | None  # The next depth's input. Only a tree needs earlier rounds'.


class HeadsDrafter(Drafter):
    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return (self.config.layers - 1,)

    @property
    def _is_sequential(self) -> bool:
        return self.config.mtp.kind == "sequential"

    def check_draft(self, draft: DraftConfig) -> None:
        depth = self.config.mtp.depth
        require(
            depth or not draft.depth,
            f"draft={draft} needs MTP heads, and this model has none. Use draft=0.",
        )
        require(
            self._is_sequential or draft.depth <= depth,
            f"draft={draft} is deeper than the {depth} parallel heads, which cannot loop.",
        )
        require(
            not draft.min_confidence,
            f"draft={draft} has a confidence cutoff, which needs a block drafter, not MTP heads.",
        )

    def list_candidates(self) -> list[list[DraftConfig]]:
        max_depth = None if self._is_sequential else self.config.mtp.depth
        return [[DraftConfig(DraftConfig.parse(s).widths[:max_depth]) for s in _CANDIDATES]]

    def list_cached_layers(self, draft: DraftConfig) -> list[ModelConfig]:
        return [self.config] * draft.depth

    def get_training_shape(self, objective: Objective, seq_len: int) -> TrainingShape:
        depth = self.config.mtp.depth
        loss_depths = depth + 1 + (objective.name == "soft_mtp" and objective.z_loss > 0)
        return TrainingShape([self.config] * depth, seq_len, loss_depths, self.config.width)

    def replace_depth(self, depth: int) -> ModelConfig:
        heads = self.config.mtp
        heads = dataclasses.replace(heads, depth=depth, modules=heads.module_count)
        return dataclasses.replace(self.config, mtp=heads)

    def extract_features(
        self, weights: Weights, state: Float[Array, "B T D"], taps: list[Float[Array, "B T D"]]
    ) -> Float[Array, "B T D"]:
        return state if self.config.mtp.chaining == "post_norm" else taps[-1]

    def compute_states(self, weights: Weights, trunk: TrunkOutput) -> Float[Array, "K+1 B T D"]:
        depth = self.config.mtp.depth
        run_layer = functools.partial(call_layer, self.config, trunk.positions)
        outputs = self._run_heads(weights, depth, run_layer, trunk.embedded, trunk.features)
        states = [trunk.state, *(state for state, _ in outputs)]
        aligned = align_states(states, trunk.positions.segment_starts)
        return sharding.constrain_sharding(aligned, None, "batch", "length")

    def count_targets(self, batch: Batch) -> Int[Array, " K+1"]:
        return self._get_target_mask(batch).sum((1, 2))

    def compute_loss(
        self,
        weights: Weights,
        readout: Float[Array, "V D"],
        trunk: TrunkOutput,
        batch: Batch,
        options: LossOptions,
    ) -> tuple[Float[Array, ""], Metrics]:
        states = self.compute_states(weights, trunk)
        mask = self._get_target_mask(batch)
        return compute_objective_loss(states, readout, batch.labels, mask, **options._asdict())

    def init_cache(
        self, draft: DraftConfig, slot_count: int, capacity: int, dtype: DTypeLike
    ) -> list[HeadCache]:
        attention = caching.create_kv_cache(self.config, slot_count, capacity, dtype)
        outputs = jnp.zeros((slot_count, draft.history_length, self.config.width), dtype)
        return [
            HeadCache(attention, RingBuffer(outputs) if self._has_reader(draft, depth) else None)
            for depth in range(1, draft.depth + 1)
        ]

    def prefill(
        self,
        weights: InferenceParams,
        draft: DraftConfig,
        prompts: PackedPrompts,
        features: Float[Array, "1 P D"],
    ) -> list[HeadCache]:
        caches = []

        def run_layer(apply_layer: Any, head: Any, *inputs: Array) -> Any:
            outputs, cache = caching.apply_packed_layer(
                apply_layer, self.config, head, prompts, *inputs
            )
            caches.append(cache)
            return outputs

        embedded = weights.embed_tokens(prompts.tokens)
        outputs = self._run_heads(weights.parts, draft.depth, run_layer, embedded, features)
        return [
            HeadCache(caches[-1], RingBuffer(output) if self._has_reader(draft, depth) else None)
            for depth, (_, output) in enumerate(outputs, 1)
        ]

    @jax.named_scope("draft")
    def propose(
        self,
        weights: InferenceParams,
        vocabulary: DraftVocabulary,
        cache: list[HeadCache],
        context: DraftContext,
    ) -> tuple[Proposal, list[HeadCache]]:
        draft = vocabulary.draft
        cache = list(cache)
        inputs: Any = None

        def compute_logits(depth: int, tree: TokenTree, leaf_count: int) -> Array:
            nonlocal inputs
            rows = self._get_rows(draft, context, tree, depth)
            source = cache[depth - 2].outputs if depth > 1 else None
            # In a chain, a head's rows are the children of the previous head's.
            if depth == 1 or source or not self._is_sequential:
                inputs = (source or context.features).read(rows.parents + 1)
            (states, inputs), cache[depth - 1] = self._run_head(
                weights, cache[depth - 1], depth, rows, inputs
            )
            leaf_states = states[:, -leaf_count:] if self._is_sequential else states[:, -1:]
            return vocabulary.compute_logits(weights, leaf_states)

        return expand_tree(vocabulary, context, weights.token_count, compute_logits), cache

    def _get_target_mask(self, batch: Batch) -> Bool[Array, "K+1 B T"]:
        return depth_mask(batch.loss_mask, self.config.mtp.depth, batch.segment_ids)

    def _has_reader(self, draft: DraftConfig, depth: int) -> bool:
        return self._is_sequential and not draft.is_chain and depth < draft.depth

    def _run_heads(
        self, weights: Weights, count: int, run_layer: LayerRunner, embedded: Array, x: Array
    ) -> Iterator[tuple[Float[Array, "B T D"], Float[Array, "B T D"]]]:
        """Yields each depth's hidden state and the next depth's input, by row.

        A row that reads past the end of its document is attended to only by later rows that do
        too, and callers use none of them.
        """
        for depth in range(1, count + 1):
            head = weights[get_head_name(self.config, depth)]
            state, output = run_layer(apply_head, head, x, jnp.roll(embedded, -depth, axis=1))
            x = output if self._is_sequential else x
            yield state, output

    def _get_rows(
        self, draft: DraftConfig, context: DraftContext, tree: TokenTree, depth: int
    ) -> TokenTree:
        """The tokens that a head has not run at their final indices, and then the drafts so far."""
        # The sequence may have grown by K + 1 tokens since this head last ran. Only a chain leaves
        # its accepted tokens, up to depth - 1 of them, at their final indices.
        count = draft.depth - (depth - 1 if self._is_sequential and draft.is_chain else 0)
        start = context.last_position - count
        if not self._is_sequential:
            return TokenTree.from_tokens(context.tokens, start, count + 1).shift_back(1)
        history = TokenTree.from_tokens(context.tokens, start, count)
        return history.append_nodes(tree).shift_back(depth)

    def _run_head(
        self,
        weights: InferenceParams,
        cache: HeadCache,
        depth: int,
        rows: TokenTree,
        inputs: Float[Array, "B R D"],
    ) -> tuple[tuple[Float[Array, "B R D"], Float[Array, "B R D"]], HeadCache]:
        (states, outputs), attention = caching.apply_cached_layer(
            apply_head,
            self.config,
            weights.parts[get_head_name(self.config, depth)],
            cache.attention,
            rows,
            RotaryEmbedding.create(rows.positions, self.config),
            inputs,
            weights.embed_tokens(rows.tokens),
        )
        ring = cache.outputs and cache.outputs.write(rows.indices, outputs)
        return (states, outputs), HeadCache(attention, ring)
