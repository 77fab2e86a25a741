"""The config of a model: its trunk and its drafter. Imports no JAX."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Literal

from jaxmtp.config.base import ConfigBase
from jaxmtp.config.user_code import CustomSettings, find_loaded
from jaxmtp.errors import require

Attention = Literal["auto", "xla", "cudnn", "pallas_gpu", "splash"]
Precision = Literal["auto", "float32", "bfloat16"]
Quantization = Literal["none", "fp8"]
MAX_DRAFT_DEPTH = 64
_DEFAULT_TAP_COUNT = 5


@dataclasses.dataclass(frozen=True)
class HeadsConfig(ConfigBase):
    prefix = "model.mtp."

    depth: int = 3
    kind: Literal["sequential", "parallel"] = "sequential"
    chaining: Literal["post_norm", "pre_norm"] = "post_norm"
    modules: int = 0  # Depth k runs module (k - 1) mod modules. 0 gives each depth its own.

    @property
    def module_count(self) -> int:
        return min(self.modules or self.depth, self.depth)

    def check(self) -> None:
        self.check_minimum(0, "depth", "modules")
        self.check_field(
            "modules",
            self.kind == "sequential" or self.module_count == self.depth,
            "0 for parallel heads, which would all predict the same token if they shared weights",
        )


@dataclasses.dataclass(frozen=True)
class BlockDrafterConfig(ConfigBase):
    """A DSpark or DFlash drafter, which replaces the MTP heads."""

    prefix = "model.drafter."

    layers: int = 0  # 0: the model has no block drafter.
    block_size: int = 7  # Rows in a block.
    target_layers: tuple[int, ...] = ()  # The trunk layers that it reads. Empty: five, spaced.
    markov_rank: int = 256  # 0: no Markov head.
    confidence_head: bool = True
    sample_from_anchor: bool = True  # False: as in DFlash, the anchor's row drafts nothing.
    mask_token: int = -1  # -1: init_from's end-of-text token, or else the last token.
    # Of its layers. 0: the trunk's.
    ffn_width: int = 0
    head_dim: int = 0
    query_heads: int = 0
    kv_heads: int = 0
    rope_base: float = 0.0
    norm_epsilon: float = 0.0

    @property
    def skipped_rows(self) -> int:
        return int(not self.sample_from_anchor)

    def check(self) -> None:
        self.check_minimum(0, "layers", "markov_rank", "ffn_width", "head_dim", "query_heads")
        self.check_minimum(0, "kv_heads", "rope_base", "norm_epsilon")
        self.check_minimum(-1, "mask_token")
        self.check_minimum(1 + self.skipped_rows, "block_size")
        self.check_field(
            "block_size", self.block_size <= MAX_DRAFT_DEPTH, f"at most {MAX_DRAFT_DEPTH}"
        )
        self.check_field("head_dim", self.head_dim % 2 == 0, "even, for rotary positions")


@dataclasses.dataclass(frozen=True)
class YarnConfig(ConfigBase):
    """YaRN's RoPE scaling (arXiv:2309.00071)."""

    prefix = "model.yarn."

    factor: float = 0.0  # The ratio of the extended context length to the original. 0 disables it.
    original_length: int = 0
    beta_fast: float = 32.0  # Channels with more rotations in `original_length` are not scaled.
    beta_slow: float = 1.0  # Channels with fewer are fully scaled.
    attention_factor: float = 0.0  # Multiplies queries and keys. 0: 1 + 0.1 ln(factor).
    truncate: bool = True  # Rounds the channel range between the betas outward to integers.

    def check(self) -> None:
        self.check_minimum(0, "original_length", "attention_factor")
        self.check_field("beta_slow", self.beta_slow > 0, "positive")
        self.check_minimum(self.beta_slow, "beta_fast")
        if self.factor or self.original_length:
            self.check_minimum(1, "factor", "original_length")


@dataclasses.dataclass(frozen=True)
class ExpertsConfig(ConfigBase):
    prefix = "model.experts."

    count: int = 0  # In each block of the trunk. 0 makes it dense, as the heads always are.
    active: int = 2
    ffn_width: int = 768
    balance_weight: float = 0.01
    renormalize: bool = True  # Whether the active experts' probabilities are scaled to sum to 1.

    def check(self) -> None:
        self.check_minimum(0, "count", "balance_weight")
        self.check_minimum(1, "active", "ffn_width")
        self.check_field(
            "active", self.active <= (self.count or self.active), "at most their count"
        )


@dataclasses.dataclass(frozen=True)
class ModelConfig(ConfigBase):
    prefix = "model."

    vocab_size: int = 50_304
    width: int = 512
    layers: int = 12
    ffn_width: int = 1408
    head_dim: int = 64
    query_heads: int = 0  # 0: width / head_dim.
    kv_heads: int = 0  # 0: as many as query heads.
    tied_readout: bool = False
    qkv_bias: bool = False  # As in Qwen2.
    qk_norm: bool = False  # As in Qwen3.
    rope_base: float = 10_000.0
    # Llama 3's: factor, low-frequency factor, high-frequency factor and original context length.
    rope_scaling: tuple[float, ...] = ()
    yarn: YarnConfig = YarnConfig()
    # Mistral's attention window, or 0. It is not applied, so longer sequences are rejected.
    sliding_window: int = 0
    norm_epsilon: float = 1e-5
    init_std: float = 0.02
    context_length: int = 0  # The maximum sequence length in generation. 0: a run's seq_len.
    stop_tokens: tuple[int, ...] = ()  # Ids that end generation, besides end-of-text.
    mtp: HeadsConfig = HeadsConfig()
    drafter: BlockDrafterConfig = BlockDrafterConfig()
    custom_drafter: str = ""  # A `Drafter` subclass as "module:Class", in place of the heads.
    experts: ExpertsConfig = ExpertsConfig()
    dtype: Precision = "auto"
    quantization: Quantization = "none"  # Of the training step's matmul operands.
    attention: Attention = "auto"
    remat: Literal["none", "elementwise", "full"] = "elementwise"

    @property
    def query_head_count(self) -> int:
        return self.query_heads or self.width // self.head_dim

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.query_head_count

    @property
    def qkv_group_sizes(self) -> tuple[int, int, int]:
        """The query, key and value columns that belong to each KV head."""
        group_size = self.query_head_count // self.kv_head_count
        return group_size * self.head_dim, self.head_dim, self.head_dim

    @property
    def draft_depth(self) -> int:
        """The drafts per round that the heads or the block drafter are trained for."""
        drafter = self.drafter
        return drafter.block_size - drafter.skipped_rows if drafter.layers else self.mtp.depth

    @property
    def drafter_taps(self) -> tuple[int, ...]:
        """`drafter.target_layers`. The default spans layers 1 to N − 3, as DSpark's does."""
        first, last = (1, self.layers - 3) if self.layers > 6 else (0, self.layers - 2)
        step = (last - first) / (_DEFAULT_TAP_COUNT - 1)
        spaced = {first + round(index * step) for index in range(_DEFAULT_TAP_COUNT)}
        return self.drafter.target_layers or tuple(sorted(spaced))

    @property
    def drafter_mask_token(self) -> int:
        return self.drafter.mask_token % self.vocab_size

    @property
    def drafter_layer_config(self) -> "ModelConfig":
        """The block drafter's layers: Qwen3's with unscaled RoPE, which every server loads."""
        drafter = self.drafter
        return ModelConfig(
            vocab_size=self.vocab_size,
            width=self.width,
            layers=drafter.layers,
            ffn_width=drafter.ffn_width or self.ffn_width,
            head_dim=drafter.head_dim or self.head_dim,
            query_heads=drafter.query_heads or self.query_head_count,
            kv_heads=drafter.kv_heads or self.kv_head_count,
            qk_norm=True,
            rope_base=drafter.rope_base or self.rope_base,
            norm_epsilon=drafter.norm_epsilon or self.norm_epsilon,
            init_std=self.init_std,
            mtp=HeadsConfig(depth=0),
            dtype=self.dtype,
            attention=self.attention,
            remat=self.remat,
        )

    def check_drafter(self) -> None:
        """Separate from `check`, since `init_from` replaces the trunk after a config is parsed."""
        drafter = self.drafter
        if not drafter.layers:
            return
        taps = self.drafter_taps
        # Servers disagree on whether the last layer's output is taken after the final norm.
        drafter.check_field(
            "target_layers",
            all(low < high for low, high in itertools.pairwise((-1, *taps, self.layers - 1))),
            f"increasing indices from 0 to {self.layers - 2}, for a trunk of {self.layers} layers",
        )
        drafter.check_field(
            "mask_token",
            drafter.mask_token < self.vocab_size,
            f"below model.vocab_size ({self.vocab_size})",
        )
        query_head_count = drafter.query_heads or self.query_head_count
        drafter.check_field(
            "kv_heads",
            query_head_count % (drafter.kv_heads or self.kv_head_count) == 0,
            f"a divisor of the drafter's {query_head_count} query heads",
        )

    def check_sequence_length(self, length: int, name: str) -> None:
        """Full attention equals sliding-window attention only up to the window's length."""
        require(
            length <= (self.sliding_window or length),
            f"{name} must be at most model.sliding_window ({self.sliding_window}), not {length}: "
            "sliding-window attention is not implemented.",
        )

    def check(self) -> None:
        self.check_reference("custom_drafter")
        self.check_field(
            "custom_drafter",
            not (self.custom_drafter and self.drafter.layers),
            "empty with model.drafter.layers",
        )
        self.check_minimum(1, "vocab_size", "width", "layers", "ffn_width", "head_dim", "rope_base")
        self.check_minimum(
            0, "query_heads", "kv_heads", "norm_epsilon", "init_std", "context_length"
        )
        self.check_field("head_dim", self.head_dim % 2 == 0, "even, for rotary positions")
        scaling = self.rope_scaling
        is_valid = not scaling or (
            len(scaling) == 4 and min(scaling) > 0 and scaling[1] < scaling[2]
        )
        self.check_field("rope_scaling", is_valid, "empty, or (factor, low, high, original length)")
        if self.yarn.factor:
            self.check_field("rope_scaling", not scaling, "empty with model.yarn.factor")
            self.check_field("rope_base", self.rope_base > 1, "above 1 with model.yarn.factor")
        self.check_minimum(0, "sliding_window")
        self.check_field(
            "context_length",
            not self.sliding_window or 1 <= self.context_length <= self.sliding_window,
            f"from 1 to model.sliding_window ({self.sliding_window})",
        )
        if not self.query_heads:
            self.check_multiple("width", self.head_dim, "model.head_dim")
        self.check_field(
            "kv_heads",
            self.query_head_count % self.kv_head_count == 0,
            f"a divisor of the {self.query_head_count} query heads",
        )


@dataclasses.dataclass(frozen=True)
class CustomModelConfig(ModelConfig):
    """The config that a custom drafter receives."""

    custom: CustomSettings = dataclasses.field(default_factory=CustomSettings)
    # Part of every compilation cache's key, since a notebook can redefine the class.
    definition: Any = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "definition", find_loaded(self.custom_drafter))
        super().__post_init__()


def get_model_fields(config: ModelConfig) -> dict[str, Any]:
    """Without those that `CustomModelConfig` adds."""
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(ModelConfig)}


def add_custom_settings(config: ModelConfig, custom: Mapping[str, Any]) -> ModelConfig:
    if not config.custom_drafter:
        return config
    return CustomModelConfig(**get_model_fields(config), custom=CustomSettings(custom))


def remove_custom_drafter(config: ModelConfig) -> ModelConfig:
    if not config.custom_drafter:
        return config
    fields = get_model_fields(config)
    fields.update(custom_drafter="", mtp=HeadsConfig(depth=0))
    return ModelConfig(**fields)
