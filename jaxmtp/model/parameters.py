"""The stored parameter tree and its initial values, as Linen modules."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmtp.config.model import ModelConfig
from jaxmtp.parallel import sharding

DRAFTER = "drafter"  # The top-level part that holds a block drafter.
# Of each initial Markov embedding. It scales the effect of an Adam step on the logits.
MARKOV_NORM = 8.0


def get_head_name(config: ModelConfig, depth: int) -> str:
    """The name of the module for `depth`. Depths beyond the last module wrap around."""
    return f"head_{(depth - 1) % config.mtp.module_count + 1}"


def is_head(part: str) -> bool:
    return part.startswith("head_")


def list_drafter_layers(config: ModelConfig) -> list[str]:
    return [f"layer_{index}" for index in range(config.drafter.layers)]


def list_draft_parts(config: ModelConfig) -> list[str]:
    """The top-level parts after the trunk, in the order that they run. Shared heads repeat."""
    if config.custom_drafter:
        return [sharding.CUSTOM_DRAFTER]
    heads = [get_head_name(config, depth) for depth in range(1, config.mtp.depth + 1)]
    return heads + [DRAFTER] * bool(config.drafter.layers)


def get_param_dtype(path: jax.tree_util.KeyPath, dtype: DTypeLike) -> DTypeLike:
    """A parameter's dtype in inference. The router stays float32, to select as in training."""
    return jnp.float32 if sharding.get_path_names(path)[-1] == "router" else dtype


class _ParameterGroup(nn.Module):
    """Declares arrays in order, since each one's random key depends on its index."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    init_std: float = 0.0

    @nn.compact
    def __call__(self) -> None:
        constants = {"scale": nn.initializers.ones, "bias": nn.initializers.zeros}
        for name, shape in self.shapes:
            self.param(name, constants.get(name, nn.initializers.normal(self.init_std)), shape)


def _declare_norm(name: str, width: int) -> None:
    _ParameterGroup((("scale", (width,)),), name=name)()


def _declare_linear(
    config: ModelConfig, name: str, shape: tuple[int, int], has_bias: bool = False
) -> None:
    _ParameterGroup(
        (("kernel", shape), *[("bias", shape[1:])] * has_bias), config.init_std, name=name
    )()


class _BlockParameters(nn.Module):
    config: ModelConfig
    has_experts: bool = False

    @nn.compact
    def __call__(self) -> None:
        config = self.config
        width = self.config.width
        query_width = config.query_head_count * config.head_dim
        kv_width = config.kv_head_count * config.head_dim
        for name in ("attention_norm", "ffn_norm"):
            _declare_norm(name, width)
        for name in ("query_norm", "key_norm") if config.qk_norm else ():
            _declare_norm(name, config.head_dim)
        for name, features in (("query", query_width), ("key", kv_width), ("value", kv_width)):
            _declare_linear(config, name, (width, features), config.qkv_bias)
        _declare_linear(config, "output", (query_width, width))
        if self.has_experts:
            count = config.experts.count
            ffn_width = config.experts.ffn_width
            shapes = (
                ("router", (width, count)),
                ("expert_gate", (count, width, ffn_width)),
                ("expert_up", (count, width, ffn_width)),
                ("expert_down", (count, ffn_width, width)),
            )
            _ParameterGroup(shapes, config.init_std, name="experts")()
        else:
            _declare_linear(config, "gate", (width, config.ffn_width))
            _declare_linear(config, "up", (width, config.ffn_width))
            _declare_linear(config, "down", (config.ffn_width, width))


class _HeadParameters(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self) -> None:
        config = self.config
        if config.mtp.kind == "sequential":
            _declare_norm("token_norm", config.width)
            _declare_norm("state_norm", config.width)
            _declare_linear(config, "merge", (2 * config.width, config.width))
        _BlockParameters(config, name="block")()
        _declare_norm("final_norm", config.width)


class _BlockDrafterParameters(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self) -> None:
        config = self.config
        width = config.width
        rank = config.drafter.markov_rank
        _declare_linear(config, "merge", (len(config.drafter_taps) * width, width))
        _declare_norm("context_norm", width)
        for name in list_drafter_layers(config):
            _BlockParameters(config.drafter_layer_config, name=name)()
        _declare_norm("final_norm", width)
        if rank:
            initializer = nn.initializers.normal(MARKOV_NORM / rank**0.5)
            self.param("markov_embedding", initializer, (config.vocab_size, rank))
            self.param("markov_readout", nn.initializers.zeros, (config.vocab_size, rank))
        if config.drafter.confidence_head:
            self.param("confidence_weight", nn.initializers.zeros, (width + rank,))
            self.param("confidence_bias", nn.initializers.zeros, (1,))


class ModelParameters(nn.Module):
    """`init` returns the tree that checkpoints store. The trunk's layers are stacked."""

    config: ModelConfig

    @nn.compact
    def __call__(self) -> None:
        config = self.config
        initializer = nn.initializers.normal(config.init_std)
        for name in ("embedding",) if config.tied_readout else ("embedding", "readout"):
            self.param(name, initializer, (config.vocab_size, config.width))
        nn.scan(
            lambda block, *_: (None, block()),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=config.layers,
        )(_BlockParameters(config, bool(config.experts.count), name="blocks"), None, None)
        _declare_norm("final_norm", config.width)
        for name in dict.fromkeys(filter(is_head, list_draft_parts(config))):
            _HeadParameters(config, name=name)()
        if config.drafter.layers:
            _BlockDrafterParameters(config, name=DRAFTER)()
