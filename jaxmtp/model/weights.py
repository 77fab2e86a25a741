"""Converts stored parameters to training's compute layout, as a differentiable function.

The query, key and value projections are fused, each RMSNorm's scale is folded into the matrices
after it, and the result is cast or quantized. Checkpoints therefore do not depend on the device.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import Kernel
from jaxmtp.model.parameters import DRAFTER, is_head, list_drafter_layers
from jaxmtp.ops.feed_forward import FeedForward, InferenceFeedForward
from jaxmtp.ops.linear import Linear, interleave
from jaxmtp.ops.skinny_matmul import InferenceLinear
from jaxmtp.parallel import sharding
from jaxmtp.platforms import hardware

type Params = dict[str, Any]
# `Params` in which "blocks", each head and the drafter are in the compute layout.
type Weights = dict[str, Any]


class BlockWeights(struct.PyTreeNode):
    qkv: Linear | InferenceLinear  # Interleaved by KV head.
    output: Linear | InferenceLinear
    feed_forward: FeedForward | InferenceFeedForward | None  # None in a block with experts.
    params: Params  # The rest: `qkv_bias`, the experts, and the norms that are not folded.
    kernel: Kernel = struct.field(pytree_node=False, default="xla")

    def get_scale(self, norm_name: str) -> Float[Array, " D"] | None:
        """None if the norm's scale is folded into the matrices after it."""
        return self.params[norm_name]["scale"] if norm_name in self.params else None


class HeadWeights(NamedTuple):
    merge: Linear | InferenceLinear | None  # None in a parallel head.
    block: BlockWeights
    final_norm: Params
    merge_scales: Float[Array, "2 D"] | None = None  # None if they are folded into `merge`.


class BlockDrafterWeights(NamedTuple):
    merge: Linear | InferenceLinear
    layers: list[BlockWeights]
    # Each layer's keys and values without its folded input norm. Empty if `qkv` has none folded.
    context_projections: list[Linear]
    params: Params  # The rest: two norms, and the Markov and confidence heads.


def select_unconverted(config: ModelConfig, drafter_params: Params) -> Params:
    converted = {"merge", *list_drafter_layers(config)}
    return {name: value for name, value in drafter_params.items() if name not in converted}


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """How the layers' matmuls run."""

    operand_dtype: DTypeLike
    gradient_dtype: DTypeLike
    kernel: Kernel = "xla"

    @classmethod
    def from_config(cls, config: ModelConfig) -> "WeightFormat":
        """Without quantization, which applies only to the training step."""
        dtype = hardware.resolve_compute_dtype(config.dtype)
        return cls(dtype, dtype)


def convert_params(
    config: ModelConfig, weight_format: WeightFormat, params: Params, unstack: bool = False
) -> Weights:
    """Converts whichever top-level parts `params` has.

    With `unstack`, "blocks" becomes a list of `BlockWeights`. Otherwise it stays as stored, and the
    trunk's scan converts one layer at a time.
    """
    weights = dict(params)
    # Sorted, so that every host traces the same program whatever its hash seed.
    for name in sorted({"embedding", "readout"} & params.keys()):
        weights[name] = sharding.constrain_sharding(params[name], *sharding.WEIGHT_AXES[name])
    for name in filter(is_head, params):
        weights[name] = _convert_head(config, weight_format, params[name])
    if DRAFTER in params:
        weights[DRAFTER] = _convert_drafter(config, weight_format, params[DRAFTER])
    if unstack and "blocks" in params:
        leaves, treedef = jax.tree.flatten(params["blocks"])
        weights["blocks"] = [
            convert_block(config, weight_format, jax.tree.unflatten(treedef, layer))
            for layer in zip(*map(jnp.unstack, leaves), strict=True)
        ]
    return weights


def detach_operands(weights: Weights) -> Weights:
    """For first derivatives only. Otherwise, a loop would accumulate zeros for each operand."""

    def detach(leaf: Linear | Array) -> Linear | Array:
        if isinstance(leaf, Linear):
            return leaf.replace(operand=jax.lax.stop_gradient(leaf.operand))
        return leaf

    return jax.tree.map(detach, weights, is_leaf=lambda leaf: isinstance(leaf, Linear))


@functools.partial(jax.jit, static_argnums=(0, 1))
def convert_block(config: ModelConfig, weight_format: WeightFormat, params: Params) -> BlockWeights:
    projections = ("query", "key", "value")
    fused = interleave([params[name]["kernel"] for name in projections], config.kv_head_count)
    qkv = _create_linear(weight_format, "query", fused, params["attention_norm"]["scale"])
    output = _create_linear(weight_format, "output", params["output"]["kernel"])
    other_params: Params = {
        name: params[name] for name in ("query_norm", "key_norm") if name in params
    }
    if config.qkv_bias:
        biases = [params[name]["bias"] for name in projections]
        other_params["qkv_bias"] = interleave(biases, config.kv_head_count)
    if "experts" in params:
        other_params |= {name: params[name] for name in ("ffn_norm", "experts")}
        return BlockWeights(qkv, output, None, other_params, weight_format.kernel)
    gate, up = (
        _create_linear(weight_format, name, params[name]["kernel"], params["ffn_norm"]["scale"])
        for name in ("gate", "up")
    )
    down = _create_linear(weight_format, "down", params["down"]["kernel"])
    return BlockWeights(
        qkv, output, FeedForward.create(gate, up, down, weight_format.kernel), other_params
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _convert_head(config: ModelConfig, weight_format: WeightFormat, params: Params) -> HeadWeights:
    merge = None
    if "merge" in params:
        scale = jnp.concatenate([params[name]["scale"] for name in ("token_norm", "state_norm")])
        merge = _create_linear(weight_format, "merge", params["merge"]["kernel"], scale)
    block = convert_block(config, weight_format, params["block"])
    return HeadWeights(merge, block, params["final_norm"])


def _convert_drafter(
    config: ModelConfig, weight_format: WeightFormat, params: Params
) -> BlockDrafterWeights:
    layer_config = config.drafter_layer_config
    layers = [params[name] for name in list_drafter_layers(config)]
    context_kernels = (
        interleave([layer["key"]["kernel"], layer["value"]["kernel"]], layer_config.kv_head_count)
        for layer in layers
    )
    return BlockDrafterWeights(
        _create_linear(weight_format, "merge", params["merge"]["kernel"]),
        [convert_block(layer_config, weight_format, layer) for layer in layers],
        [_create_linear(weight_format, "key", kernel) for kernel in context_kernels],
        select_unconverted(config, params),
    )


def _create_linear(
    weight_format: WeightFormat,
    name: str,
    kernel: Float[Array, "D F"],
    norm_scale: Float[Array, " D"] | None = None,
) -> Linear:
    if norm_scale is not None:
        kernel = kernel.astype(jnp.float32) * norm_scale[:, None]
    # The constraint also applies to the gradient, whose all-reduce becomes a reduce-scatter.
    master = sharding.constrain_sharding(
        kernel.astype(weight_format.gradient_dtype), *sharding.WEIGHT_AXES[name]
    )
    return Linear.create(master, weight_format.operand_dtype)
