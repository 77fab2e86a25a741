"""The interface between a drafter and the code that trains it and decodes with it."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxmtp.config.decoding import DraftConfig
from jaxmtp.config.model import ModelConfig, Quantization
from jaxmtp.config.schema import Kernel, Objective
from jaxmtp.config.user_code import CustomSettings
from jaxmtp.data.batches import Batch
from jaxmtp.model.caching import PackedPrompts, RingBuffer, TokenTree
from jaxmtp.model.experts import Routing
from jaxmtp.model.inference import InferenceParams
from jaxmtp.model.trunk import Positions
from jaxmtp.model.weights import Params, Weights
from jaxmtp.ops.sampling import Sampler
from jaxmtp.ops.skinny_matmul import InferenceLinear

# A tree of `KVCache` and `RingBuffer`. The engine resizes it and inserts prompts into it.
type DraftCache = PyTree
type Metrics = dict[str, Array]


class TrunkOutput(NamedTuple):
    embedded: Float[Array, "B T D"]
    hidden: Float[Array, "B T D"]  # The last layer's output.
    state: Float[Array, "B T D"]  # After the final norm.
    features: Float[Array, "B T D"]  # From `extract_features`.
    positions: Positions
    routing: Routing | None


class LossOptions(NamedTuple):
    """The arguments of `mtp_loss` that are not part of the batch."""

    objective: Objective
    counts: Int[Array, " K+1"] | None = None
    progress: ArrayLike | None = None
    agreement: bool = False
    fixed_depths: int = 0
    kernel: Kernel = "xla"
    quantization: Quantization = "none"
    float16_logits: bool = False
    # For `objective.loss_fn`.
    custom: Mapping[str, Any] = CustomSettings()
    is_validation: bool = False


class TrainingShape(NamedTuple):
    """What one training sequence costs beyond the trunk."""

    layers: list[ModelConfig]
    row_count: int  # That each layer runs, and that the loss scores at each depth.
    loss_depths: int  # The teacher's included.
    loss_width: int


class DraftVocabulary(struct.PyTreeNode):
    """A draft's shape, and the tokens that it may contain."""

    draft: DraftConfig = struct.field(pytree_node=False)
    # The tokens, and their rows of the readout. None means all.
    tokens: Int[Array, " U"] | None = None
    readout: Float[Array, "U D"] | None = None

    def compute_logits(
        self, weights: InferenceParams, states: Float[Array, "B R D"]
    ) -> Float[Array, "B R U"]:
        if self.readout is None:
            return weights.compute_logits(states)
        return InferenceLinear(self.readout, (None, None)).multiply(states, jnp.float32)


class DraftContext(NamedTuple):
    """Each slot's sequence at the start of a round."""

    tokens: RingBuffer  # Up to `last_position`.
    features: RingBuffer  # From `extract_features`, up to the position before it.
    last_position: Int[Array, " B"]  # The root of the tree. The trunk has not run it yet.
    sampler: Sampler
    keys: PRNGKeyArray


class Proposal(NamedTuple):
    tree: TokenTree
    # The distribution of each token of a sampled chain. None if drafts were selected by top-k.
    probs: Float[Array, "B K V"] | None = None
    # The leading nodes of a chain that a confidence cutoff keeps, the root included.
    node_count: Int[Array, " B"] | None = None


@dataclasses.dataclass(frozen=True)
class Drafter(abc.ABC):
    """Pure functions of a drafter's weights. It is hashable, so it can be a static argument."""

    config: ModelConfig

    @property
    @abc.abstractmethod
    def tapped_layers(self) -> tuple[int, ...]:
        """The indices of the trunk layers whose outputs it reads, in increasing order."""

    @abc.abstractmethod
    def check_draft(self, draft: DraftConfig) -> None:
        """Raises `UserError` for a shape that it cannot propose."""

    @abc.abstractmethod
    def list_candidates(self) -> list[list[DraftConfig]]:
        """The shapes for `draft="auto"` to time. It may skip the end of each series."""

    @abc.abstractmethod
    def list_cached_layers(self, draft: DraftConfig) -> list[ModelConfig]:
        """The shape of each layer that has a KV cache in decoding."""

    @abc.abstractmethod
    def get_training_shape(self, objective: Objective, seq_len: int) -> TrainingShape: ...

    @abc.abstractmethod
    def replace_depth(self, depth: int) -> ModelConfig:
        """The config that runs the same parameters for `depth` drafts."""

    @abc.abstractmethod
    def extract_features(
        self, weights: Weights, state: Float[Array, "B T D"], taps: list[Float[Array, "B T D"]]
    ) -> Float[Array, "B T D"]:
        """Its input at each position, from the trunk's final state and its tapped outputs."""

    @property
    def custom(self) -> CustomSettings:
        """A custom drafter's `custom.*` settings."""
        return CustomSettings(getattr(self.config, "custom", ()))

    def init_params(self, key: PRNGKeyArray) -> Params:
        """A custom drafter's nested dict of arrays, stored as the part "custom_drafter"."""
        raise NotImplementedError(f"{type(self).__name__} must define init_params.")

    def derive_params(self, params: Params, key: PRNGKeyArray) -> Params:
        """The top-level parts whose initial values derive from a pretrained trunk's `params`."""
        return {}

    def compute_states(self, weights: Weights, trunk: TrunkOutput) -> Float[Array, "K+1 B T D"]:
        """The trunk's hidden state, and those of any depths that predict every position."""
        return trunk.state[None]

    def sample_targets(self, objective: Objective, batch: Batch, key: PRNGKeyArray) -> Batch:
        """Adds any random choices to a global batch, so that they do not depend on its split."""
        return batch

    @abc.abstractmethod
    def count_targets(self, batch: Batch) -> Int[Array, " K+1"]:
        """The number of targets at each depth, in a result of `sample_targets`."""

    @abc.abstractmethod
    def compute_loss(
        self,
        weights: Weights,
        readout: Float[Array, "V D"],
        trunk: TrunkOutput,
        batch: Batch,
        options: LossOptions,
    ) -> tuple[Float[Array, ""], Metrics]:
        """The training forward pass, with the metrics of `mtp_loss`."""

    @abc.abstractmethod
    def init_cache(
        self, draft: DraftConfig, slot_count: int, capacity: int, dtype: DTypeLike
    ) -> DraftCache:
        """An empty cache, for sequences of up to `capacity` tokens."""

    @abc.abstractmethod
    def prefill(
        self,
        weights: InferenceParams,
        draft: DraftConfig,
        prompts: PackedPrompts,
        features: Float[Array, "1 P D"],
    ) -> DraftCache:
        """A cache with one slot, which has an entry for each token of `prompts`."""

    @abc.abstractmethod
    def propose(
        self,
        weights: InferenceParams,
        vocabulary: DraftVocabulary,
        cache: DraftCache,
        context: DraftContext,
    ) -> tuple[Proposal, DraftCache]:
        """Adds the tokens accepted since its last call to `cache`, and drafts a tree."""
