"""The DSpark and DFlash drafters, which compute all their drafts' states in one pass.

A block's first row is the anchor, the newest token, and the others are a mask token. Each row
attends to the whole block, and to the trunk's features at the positions before the anchor.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxmtp.config.decoding import DraftConfig
from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import Objective
from jaxmtp.data.batches import Batch
from jaxmtp.drafters import anchors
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
from jaxmtp.model.caching import PackedPrompts, TokenTree, gather_nodes
from jaxmtp.model.inference import InferenceParams
from jaxmtp.model.layers import RotaryEmbedding, apply_block, project_context
from jaxmtp.model.parameters import DRAFTER, MARKOV_NORM
from jaxmtp.model.trunk import apply_remat
from jaxmtp.model.weights import BlockWeights, Params, Weights
from jaxmtp.objectives.dspark import BlockPredictions, compute_dspark_loss
from jaxmtp.objectives.losses import linear_cross_entropy
from jaxmtp.ops.attention.anchored import compute_anchored_attention
from jaxmtp.ops.cached_attention.api import KVCache, attend_cache
from jaxmtp.ops.linear import Linear, linear
from jaxmtp.ops.linear_loss.api import get_operand_dtype
from jaxmtp.ops.norm import rms_norm
from jaxmtp.ops.skinny_matmul import InferenceLinear

_CANDIDATE_CONFIDENCE = 0.3
_CANDIDATE_WIDTH = 3


class BlockDrafter(Drafter):
    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self.config.drafter_taps

    def check_draft(self, draft: DraftConfig) -> None:
        depth = self.config.draft_depth
        require(draft.depth <= depth, f"draft={draft} is deeper than the drafter's {depth} rows.")
        require(
            self.config.drafter.confidence_head or not draft.min_confidence,
            f"draft={draft} has a confidence cutoff, and this drafter has no confidence head.",
        )

    def list_candidates(self) -> list[list[DraftConfig]]:
        """A block costs nearly the same at any depth, so a slow short chain rules out nothing."""
        depth = self.config.draft_depth
        chain = (1,) * depth
        candidates = [DraftConfig(chain), DraftConfig(chain[: (depth + 1) // 2]), DraftConfig((1,))]
        candidates.append(DraftConfig((_CANDIDATE_WIDTH,) * depth))
        if self.config.drafter.confidence_head:
            candidates.append(DraftConfig(chain, min_confidence=_CANDIDATE_CONFIDENCE))
        return [[draft] for draft in dict.fromkeys(candidates)]

    def list_cached_layers(self, draft: DraftConfig) -> list[ModelConfig]:
        return [self.config.drafter_layer_config] * self.config.drafter.layers * bool(draft.depth)

    def get_training_shape(self, objective: Objective, seq_len: int) -> TrainingShape:
        drafter = self.config.drafter
        return TrainingShape(
            [self.config.drafter_layer_config] * drafter.layers,
            min(objective.anchors, seq_len) * drafter.block_size,
            2,
            self.config.width + drafter.markov_rank,
        )

    def replace_depth(self, depth: int) -> ModelConfig:
        drafter = self.config.drafter
        drafter = dataclasses.replace(drafter, block_size=max(1, depth) + drafter.skipped_rows)
        return dataclasses.replace(self.config, drafter=drafter)

    def extract_features(
        self, weights: Weights, state: Float[Array, "B T D"], taps: list[Float[Array, "B T D"]]
    ) -> Float[Array, "B T D"]:
        merged = linear(jnp.concatenate(taps, axis=-1), weights[DRAFTER].merge)
        return self._normalize(weights[DRAFTER].params["context_norm"], merged)

    def derive_params(self, params: Params, key: PRNGKeyArray) -> Params:
        """The Markov embedding is a projection of the trunk's, so similar tokens share updates."""
        if not (rank := self.config.drafter.markov_rank):
            return {}
        embedding = params["embedding"]
        projection = jax.random.normal(key, (self.config.width, rank), embedding.dtype)
        projected = jnp.matmul(embedding, projection, preferred_element_type=jnp.float32)
        normalized = rms_norm(projected - projected.mean(0), MARKOV_NORM / rank**0.5, 1e-12)
        return {DRAFTER: params[DRAFTER] | {"markov_embedding": normalized}}

    def sample_targets(self, objective: Objective, batch: Batch, key: PRNGKeyArray) -> Batch:
        count = min(objective.anchors, batch.inputs.shape[1])
        return batch._replace(anchors=anchors.sample_anchors(batch, count, key))

    def count_targets(self, batch: Batch) -> Int[Array, " K+1"]:
        draft_counts = anchors.get_draft_mask(batch, self.config.draft_depth).sum((0, 1))
        return jnp.concatenate([batch.loss_mask.sum()[None], draft_counts])

    def predict_blocks(
        self, weights: Weights, trunk: TrunkOutput, batch: Batch
    ) -> BlockPredictions:
        """Runs all of `batch.anchors`' blocks in one pass, with a teacher-forced Markov head."""
        config = self.config
        drafter = weights[DRAFTER]
        positions = anchors.get_draft_positions(batch, config.drafter.block_size)
        starts = positions[..., 0]
        mask_embedding = jnp.take(weights["embedding"], config.drafter_mask_token, axis=0)
        rows = jnp.where(
            jnp.arange(config.drafter.block_size)[:, None] == 0,
            gather_nodes(trunk.embedded, starts)[:, :, None],
            mask_embedding.astype(trunk.embedded.dtype),
        )
        segment_starts = trunk.positions.segment_starts
        context_starts = (
            0 * starts if segment_starts is None else gather_nodes(segment_starts, starts)
        )
        spans = jnp.stack([context_starts, starts], axis=-1)
        layer_config = config.drafter_layer_config
        rotaries = tuple(
            RotaryEmbedding.create(indices, layer_config)
            for indices in (jnp.arange(batch.inputs.shape[1]), positions.reshape(len(rows), -1))
        )
        x = rows.reshape(len(rows), -1, config.width)
        for layer in zip(drafter.layers, drafter.context_projections, strict=True):
            x = _apply_anchored_layer(layer_config, *layer, rotaries, spans, trunk.features, x)

        draft_positions = positions[..., : config.draft_depth]
        states = self._join_markov(
            drafter.params,
            self._compute_row_states(drafter.params, x.reshape(rows.shape)),
            gather_nodes(batch.inputs, draft_positions),
        )
        return BlockPredictions(
            gather_nodes(trunk.state, draft_positions),
            states,
            self._compute_confidence_logits(drafter.params, states),
            gather_nodes(batch.labels, draft_positions),
            anchors.get_draft_mask(batch, config.draft_depth),
        )

    def compute_loss(
        self,
        weights: Weights,
        readout: Float[Array, "V D"],
        trunk: TrunkOutput,
        batch: Batch,
        options: LossOptions,
    ) -> tuple[Float[Array, ""], Metrics]:
        counts = self.count_targets(batch) if options.counts is None else options.counts
        markov_readout = weights[DRAFTER].params.get("markov_readout")
        dtype = trunk.state.dtype
        loss, metrics = compute_dspark_loss(
            self.predict_blocks(weights, trunk, batch),
            readout,
            None if markov_readout is None else markov_readout[: len(readout)],
            options.objective,
            counts[1:],
            get_operand_dtype(dtype) if options.float16_logits else dtype,
            options.kernel,
            options.agreement,
            options.quantization,
        )
        # Training estimates it at the anchors, which costs nothing. Validation scores every token.
        ntp_loss = metrics.pop("teacher_loss")[0]
        if options.agreement:
            token_weights = batch.loss_mask / jnp.maximum(counts[0], 1)
            ntp_loss = linear_cross_entropy(
                trunk.state, readout, batch.labels, token_weights, kernel=options.kernel
            )
        depth_loss = jnp.concatenate([ntp_loss[None], metrics["depth_loss"]])
        return loss, metrics | {"ntp_loss": ntp_loss, "depth_loss": depth_loss}

    def init_cache(
        self, draft: DraftConfig, slot_count: int, capacity: int, dtype: DTypeLike
    ) -> list[KVCache]:
        layers = self.list_cached_layers(draft)
        return [caching.create_kv_cache(layer, slot_count, capacity, dtype) for layer in layers]

    def prefill(
        self,
        weights: InferenceParams,
        draft: DraftConfig,
        prompts: PackedPrompts,
        features: Float[Array, "1 P D"],
    ) -> list[KVCache]:
        config = self.config.drafter_layer_config
        rotary = RotaryEmbedding.create(prompts.positions, config)
        return [
            KVCache.from_projections(*project_context(config, layer, None, rotary, features))
            for layer in weights.parts[DRAFTER].layers
        ]

    @jax.named_scope("draft")
    def propose(
        self,
        weights: InferenceParams,
        vocabulary: DraftVocabulary,
        cache: list[KVCache],
        context: DraftContext,
    ) -> tuple[Proposal, list[KVCache]]:
        draft = vocabulary.draft
        params = weights.parts[DRAFTER].params
        states, cache = self._run_block(weights, draft.depth, cache, context)
        logits = vocabulary.compute_logits(weights, states)
        markov_readout = params.get("markov_readout")
        if markov_readout is not None:
            is_subset = vocabulary.tokens is not None
            markov_readout = InferenceLinear(
                markov_readout[vocabulary.tokens] if is_subset else markov_readout,
                (None if is_subset else "vocab", None),
            )

        def compute_logits(depth: int, tree: TokenTree, leaf_count: int) -> Array:
            row_logits = logits[:, depth - 1, None]
            if markov_readout is None:
                return row_logits
            embedded = _embed_markov(params, tree.tokens[:, -leaf_count:])
            return (
                row_logits + markov_readout.multiply(embedded, jnp.float32)[..., : logits.shape[-1]]
            )

        proposal = expand_tree(vocabulary, context, weights.token_count, compute_logits)
        if not draft.min_confidence:
            return proposal, cache
        # A draft's confidence depends only on the tokens before it, so the cutoff is lossless.
        states = self._join_markov(params, states, proposal.tree.tokens[:, :-1])
        confidence_logits = self._compute_confidence_logits(params, states)
        assert confidence_logits is not None
        is_confident = jax.nn.sigmoid(confidence_logits) >= draft.min_confidence
        return proposal._replace(node_count=1 + is_confident.cumprod(-1).sum(-1)), cache

    def _run_block(
        self, weights: InferenceParams, depth: int, caches: list[KVCache], context: DraftContext
    ) -> tuple[Float[Array, "B K D"], list[KVCache]]:
        """Runs only the rows that `depth` drafts need, as the servers do."""
        config = self.config.drafter_layer_config
        drafter = weights.parts[DRAFTER]
        anchor_positions = context.last_position[:, None]
        # The sequence has grown by up to depth + 1 tokens, which overwrite the previous block.
        context_positions = anchor_positions + jnp.arange(-depth - 1, 0)
        offsets = jnp.arange(depth + self.config.drafter.skipped_rows)
        positions = context_positions, anchor_positions + offsets
        rotaries = tuple(RotaryEmbedding.create(indices, config) for indices in positions)
        features = context.features.read(context_positions)
        anchor_tokens = context.tokens.read(anchor_positions)
        tokens = jnp.where(offsets == 0, anchor_tokens, self.config.drafter_mask_token)
        x = weights.embed_tokens(tokens)
        updated = []
        for layer, cache in zip(drafter.layers, caches, strict=True):
            x, cache = _apply_cached_layer(
                config, layer, cache, rotaries, context_positions[:, 0], features, x
            )
            updated.append(cache)
        return self._compute_row_states(drafter.params, x), updated

    def _compute_row_states(
        self, params: Params, x: Float[Array, "*blocks rows D"]
    ) -> Float[Array, "*blocks K D"]:
        return self._normalize(params["final_norm"], x[..., self.config.drafter.skipped_rows :, :])

    def _normalize(self, params: Params, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return rms_norm(x, params["scale"], self.config.drafter_layer_config.norm_epsilon)

    def _join_markov(
        self, params: Params, states: Float[Array, "... D"], previous_tokens: Int[Array, "..."]
    ) -> Float[Array, "... D+r"]:
        if not self.config.drafter.markov_rank:
            return states
        embedded = _embed_markov(params, previous_tokens).astype(states.dtype)
        return jnp.concatenate([states, embedded], axis=-1)

    def _compute_confidence_logits(
        self, params: Params, states: Float[Array, "... D+r"]
    ) -> Float[Array, "..."] | None:
        if not self.config.drafter.confidence_head:
            return None
        products = states.astype(jnp.float32) * params["confidence_weight"]
        return products.sum(-1) + params["confidence_bias"]


def _embed_markov(params: Params, tokens: Int[Array, "..."]) -> Float[Array, "... r"]:
    return jnp.take(params["markov_embedding"], tokens, axis=0, mode="clip")


# Both layer functions are jitted, so that they are traced once and not once per layer.
@functools.partial(jax.jit, static_argnums=0)
def _apply_anchored_layer(
    config: ModelConfig,
    weights: BlockWeights,
    projection: Linear,
    rotaries: tuple[RotaryEmbedding, RotaryEmbedding],
    spans: Int[Array, "B A 2"],
    features: Float[Array, "B T D"],
    x: Float[Array, "B Aγ D"],
) -> Float[Array, "B Aγ D"]:
    def attend(query: Array, *block: Array) -> Array:
        context = project_context(config, weights, projection, rotaries[0], features)
        key, value = (jnp.concatenate(pair, axis=1) for pair in zip(context, block, strict=True))
        return compute_anchored_attention(query, key, value, spans, config.attention)

    apply_layer = functools.partial(apply_block, config, weights, attend, rotaries[1])
    return apply_remat(config, apply_layer)(x)[0]


@functools.partial(jax.jit, static_argnums=0)
def _apply_cached_layer(
    config: ModelConfig,
    weights: BlockWeights,
    cache: KVCache,
    rotaries: tuple[RotaryEmbedding, RotaryEmbedding],
    start: Int[Array, " B"],
    features: Float[Array, "B C D"],
    x: Float[Array, "B R D"],
) -> tuple[Float[Array, "B R D"], KVCache]:
    """Stores `features` from index `start`, which may be negative, and then the block."""
    context_count = features.shape[1]

    def attend(query: Array, *block: Array) -> Array:
        nonlocal cache
        context = project_context(config, weights, None, rotaries[0], features)
        key, value = (jnp.concatenate(pair, axis=1) for pair in zip(context, block, strict=True))
        # With zero queries for the context, one attention kernel also stores it.
        query = jnp.pad(query, ((0, 0), (context_count, 0), (0, 0), (0, 0)))
        is_stored = start[:, None] + jnp.arange(key.shape[1]) >= 0
        mask = is_stored[:, None].repeat(key.shape[1], axis=1)
        output, cache = attend_cache(query, key, value, cache, start, mask)
        return output[:, context_count:]

    x, _ = apply_block(config, weights, attend, rotaries[1], x)
    return x, cache
