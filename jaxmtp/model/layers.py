"""The Llama block and the MTP module, as pure functions that compute in their input's dtype."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmtp.config.model import ModelConfig
from jaxmtp.model.experts import Routing, apply_experts
from jaxmtp.model.weights import BlockWeights, HeadWeights, Params
from jaxmtp.ops.feed_forward import feed_forward
from jaxmtp.ops.linear import Linear, deinterleave, linear
from jaxmtp.ops.norm import ScaledRows, normalize, normalize_input, rms_norm
from jaxmtp.ops.residuals import mark_residuals
from jaxmtp.parallel import sharding

# (query, key, value) -> output, each [B, T, heads, head_dim]. It applies the attention mask.
type AttentionFn = Callable[[Array, Array, Array], Array]


class RotaryEmbedding(NamedTuple):
    """Rotary position embedding, pairing channel i with channel i + head_dim / 2."""

    cos: Float[Array, "*batch T 1 1 half"]
    signed_sin: Float[Array, "*batch T 1 2 half"]

    @classmethod
    def create(cls, positions: Int[Array, "*batch T"], config: ModelConfig) -> "RotaryEmbedding":
        angles = positions[..., None, None, None] * compute_rope_frequencies(config)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if config.yarn.factor:
            scale = config.yarn.attention_factor or 1 + 0.1 * math.log(config.yarn.factor)
            cos, sin = scale * cos, scale * sin
        tables = cls(cos, jnp.concatenate([-sin, sin], axis=-2))
        # Otherwise XLA recomputes them for every head of every layer.
        return jax.lax.optimization_barrier(tables)

    def rotate(self, heads: Float[Array, "B T H d"]) -> Float[Array, "B T H d"]:
        # Reversing a pair axis fuses into one kernel, which a split and a concatenation do not.
        pairs = heads.reshape(*heads.shape[:-1], 2, -1).astype(jnp.float32)
        rotated = pairs * self.cos + jnp.flip(pairs, -2) * self.signed_sin
        return rotated.astype(heads.dtype).reshape(heads.shape)


def compute_rope_frequencies(config: ModelConfig) -> Float[Array, " half"]:
    """Each channel pair's rotation per position, in radians."""
    exponents = jnp.arange(0, config.head_dim, 2) / config.head_dim
    frequencies = config.rope_base**-exponents
    if config.rope_scaling:
        # Llama 3 lowers the frequencies that have few periods in its original context.
        factor, low, high, length = config.rope_scaling
        blend = jnp.clip((length * frequencies / (2 * jnp.pi) - low) / (high - low), 0, 1)
        return frequencies * (blend + (1 - blend) / factor)
    if config.yarn.factor:
        # So does YaRN, but its ramp is linear in the pair's index.
        start, stop = _get_yarn_ramp_bounds(config)
        ramp = jnp.clip((jnp.arange(len(frequencies)) - start) / (stop - start or 1e-3), 0, 1)
        return frequencies * (1 - ramp + ramp / config.yarn.factor)
    return frequencies


def _get_yarn_ramp_bounds(config: ModelConfig) -> tuple[float, float]:
    """The pair indices with `beta_fast` and `beta_slow` rotations in the original context."""
    yarn = config.yarn
    start, stop = (
        config.head_dim / 2 * math.log(yarn.original_length / (math.tau * beta), config.rope_base)
        for beta in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        start, stop = math.floor(start), math.ceil(stop)
    # Published models were trained with this upper limit, although it exceeds the pair count.
    return max(start, 0), min(stop, config.head_dim - 1)


def apply_block(
    config: ModelConfig,
    weights: BlockWeights,
    attend: AttentionFn,
    rotary: RotaryEmbedding,
    x: Float[Array, "B T D"],
) -> tuple[Float[Array, "B T D"], Routing | None]:
    x = sharding.constrain_sharding(x, "batch", "length")
    normalized, x = normalize_input(x, weights.get_scale("attention_norm"), config.norm_epsilon)
    x += _apply_attention(config, weights, attend, rotary, normalized)
    if weights.feed_forward:
        normalized, x = normalize_input(x, weights.get_scale("ffn_norm"), config.norm_epsilon)
        update = feed_forward(normalized, weights.feed_forward)
        routing = None
    else:
        normalized = rms_norm(x, weights.params["ffn_norm"]["scale"], config.norm_epsilon)
        update, routing = apply_experts(
            config, weights.params["experts"], normalized, weights.kernel
        )
    return sharding.constrain_sharding(x + update, "batch", "length"), routing


def apply_head(
    config: ModelConfig,
    weights: HeadWeights,
    attend: AttentionFn,
    rotary: RotaryEmbedding,
    x: Float[Array, "B T D"],
    embedded: Float[Array, "B T D"],
) -> tuple[Float[Array, "B T D"], Float[Array, "B T D"]]:
    """One MTP module. Its row i reads the previous depth's row i and one token further ahead."""
    if weights.merge:
        pair = jnp.stack([embedded, x], axis=2)
        if weights.merge_scales is None:
            pair, _ = normalize(pair, config.norm_epsilon)
        else:
            pair = rms_norm(pair, weights.merge_scales, config.norm_epsilon)
        x = linear(pair.reshape(*x.shape[:2], -1), weights.merge, math.sqrt(config.width))
    x, _ = apply_block(config, weights.block, attend, rotary, x)
    return apply_final_norm(config, weights.final_norm, x)


def apply_final_norm(
    config: ModelConfig, params: Params, x: Float[Array, "B T D"]
) -> tuple[Float[Array, "B T D"], Float[Array, "B T D"]]:
    """A depth's hidden state after its final norm, and the next depth's input."""
    state = rms_norm(x, params["scale"], config.norm_epsilon)
    return state, state if config.mtp.chaining == "post_norm" else x


def project_context(
    config: ModelConfig,
    weights: BlockWeights,
    projection: Linear | None,
    rotary: RotaryEmbedding,
    context: Float[Array, "B T D"],
) -> tuple[Float[Array, "B T KV d"], Float[Array, "B T KV d"]]:
    """The keys and values of a block drafter's context, which skips the layer's input norm."""
    fused = linear(context, projection or weights.qkv)
    fused = sharding.constrain_sharding(fused, "batch", "length", "heads")
    parts = deinterleave(fused, config.qkv_group_sizes[1 if projection else 0 :])[-2:]
    key, value = (part.reshape(*context.shape[:2], -1, config.head_dim) for part in parts)
    key = rms_norm(key, weights.params["key_norm"]["scale"], config.norm_epsilon)
    return rotary.rotate(key), value


def _apply_attention(
    config: ModelConfig,
    weights: BlockWeights,
    attend: AttentionFn,
    rotary: RotaryEmbedding,
    normalized: Float[Array, "B T D"] | ScaledRows,
) -> Float[Array, "B T D"]:
    head_dim = config.head_dim
    qkv = linear(normalized, weights.qkv, bound=math.sqrt(config.width))
    rows = qkv.shape[:2]
    if config.qkv_bias:
        qkv = (qkv + weights.params["qkv_bias"]).astype(qkv.dtype)
    qkv = sharding.constrain_sharding(qkv, "batch", "length", "heads")
    parts = deinterleave(qkv, config.qkv_group_sizes)
    query, key, value = (part.reshape(*rows, -1, head_dim) for part in parts)
    if config.qk_norm:
        query = rms_norm(query, weights.params["query_norm"]["scale"], config.norm_epsilon)
        key = rms_norm(key, weights.params["key_norm"]["scale"], config.norm_epsilon)
    query, key, value = mark_residuals((rotary.rotate(query), rotary.rotate(key), value))
    attended = attend(query, key, value).reshape(*rows, -1)
    return linear(sharding.constrain_sharding(attended, "batch", "length", "heads"), weights.output)
