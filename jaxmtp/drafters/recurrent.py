"""A base class for custom drafters that need no attention, such as Medusa's or Hydra's heads."""

import abc
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmtp.config.decoding import DraftConfig
from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import Objective
from jaxmtp.drafters.api import DraftContext, DraftVocabulary, Proposal, TrainingShape
from jaxmtp.drafters.heads import HeadsDrafter, LayerRunner
from jaxmtp.drafters.tree import expand_tree
from jaxmtp.errors import require
from jaxmtp.model.caching import PackedPrompts, TokenTree, gather_nodes
from jaxmtp.model.inference import InferenceParams
from jaxmtp.model.weights import Params, Weights
from jaxmtp.parallel.sharding import CUSTOM_DRAFTER


class RecurrentDrafter(HeadsDrafter):
    """Implement `init_params` and `predict`. It trains with any of the heads' objectives."""

    @abc.abstractmethod
    def init_params(self, key: PRNGKeyArray) -> Params:
        """A nested dict of float32 arrays."""

    @abc.abstractmethod
    def predict(
        self,
        params: Params,
        state: Float[Array, "B T D"],
        embedded: Float[Array, "B T D"],
        depth: int,
    ) -> Float[Array, "B T D"]:
        """Returns the hidden state that predicts the next token, through the trunk's readout.

        Args:
          params: From `init_params`, in the compute dtype.
          state: The previous depth's hidden state. At depth 1, it is the trunk's.
          embedded: The embedding of the token that `state` predicted.
          depth: From 1 to `config.mtp.depth`. Positions along T must not interact.
        """

    def check_draft(self, draft: DraftConfig) -> None:
        depth = self.config.mtp.depth
        require(draft.depth <= depth, f"draft={draft} exceeds the drafter's depth of {depth}.")
        super().check_draft(draft)

    def list_candidates(self) -> list[list[DraftConfig]]:
        depth = self.config.mtp.depth
        (series,) = super().list_candidates()
        return [list(dict.fromkeys(DraftConfig(draft.widths[:depth]) for draft in series))]

    def list_cached_layers(self, draft: DraftConfig) -> list[ModelConfig]:
        return []

    def get_training_shape(self, objective: Objective, seq_len: int) -> TrainingShape:
        return super().get_training_shape(objective, seq_len)._replace(layers=[])

    def init_cache(
        self, draft: DraftConfig, slot_count: int, capacity: int, dtype: DTypeLike
    ) -> list[Any]:
        return []

    def prefill(
        self, weights: InferenceParams, draft: DraftConfig, prompts: PackedPrompts, features: Array
    ) -> list[Any]:
        return []

    def propose(
        self,
        weights: InferenceParams,
        vocabulary: DraftVocabulary,
        cache: list[Any],
        context: DraftContext,
    ) -> tuple[Proposal, list[Any]]:
        # The state that predicted the root, and then the state after each node.
        states = [context.features.read(context.last_position[:, None] - 1)]

        def compute_logits(depth: int, tree: TokenTree, leaf_count: int) -> Array:
            parents = tree.parents[:, -leaf_count:] - tree.start[:, None]
            parent_states = gather_nodes(jnp.concatenate(states, axis=1), parents + 1)
            embedded = weights.embed_tokens(tree.tokens[:, -leaf_count:])
            states.append(self._predict(weights.parts, parent_states, embedded, depth))
            return vocabulary.compute_logits(weights, states[-1])

        return expand_tree(vocabulary, context, weights.token_count, compute_logits), cache

    def _run_heads(
        self, weights: Weights, count: int, run_layer: LayerRunner, embedded: Array, x: Array
    ) -> Iterator[tuple[Float[Array, "B T D"], Float[Array, "B T D"]]]:
        for depth in range(1, count + 1):
            x = self._predict(weights, x, jnp.roll(embedded, -depth, axis=1), depth)
            yield x, x

    def _predict(self, weights: Weights, state: Array, embedded: Array, depth: int) -> Array:
        params = jax.tree.map(lambda param: param.astype(state.dtype), weights[CUSTOM_DRAFTER])
        output = self.predict(params, state, embedded, depth)
        require(
            jnp.shape(output) == state.shape,
            f"predict must return shape {state.shape}, not {jnp.shape(output)}.",
        )
        return output.astype(state.dtype)
