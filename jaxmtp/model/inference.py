"""Converts stored parameters to decoding's compute layout, and back.

The layers are unstacked, the projections fused and the matrices transposed. Unlike training's
layout, this only permutes values, so a model never needs to keep both.
"""

import functools
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxmtp.config.model import ModelConfig
from jaxmtp.model.layer_iteration import ParamPiece
from jaxmtp.model.parameters import DRAFTER, get_param_dtype, is_head, list_drafter_layers
from jaxmtp.model.weights import (
    BlockDrafterWeights,
    BlockWeights,
    HeadWeights,
    Params,
    select_unconverted,
)
from jaxmtp.ops.feed_forward import InferenceFeedForward
from jaxmtp.ops.linear import deinterleave, interleave
from jaxmtp.ops.skinny_matmul import InferenceLinear
from jaxmtp.parallel import sharding
from jaxmtp.platforms import hardware

_PROJECTIONS = ("query", "key", "value")
_MERGE_NORMS = ("token_norm", "state_norm")
_UNCONVERTED = ("attention_norm", "ffn_norm", "query_norm", "key_norm", "experts")


class InferenceParams(struct.PyTreeNode):
    blocks: list[BlockWeights]
    parts: dict[str, Any]  # The other top-level parts. Only a drafter's layout differs.
    config: ModelConfig = struct.field(pytree_node=False)
    token_count: int = struct.field(pytree_node=False)  # The readout's other rows are padding.
    mesh: Mesh = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, config: ModelConfig, token_count: int, mesh: Mesh, pieces: Iterable[ParamPiece]
    ) -> Self:
        """Converts `pieces` onto `mesh` one at a time. The trunk's layers must be in order."""
        dtype = hardware.resolve_compute_dtype(config.dtype)
        blocks = []
        parts = {}
        for part, _, params in pieces:
            with jax.set_mesh(mesh):
                shardings = sharding.get_shardings(sharding.add_shardings({part: params}))
                params = jax.tree.map_with_path(
                    lambda path, leaf: leaf.astype(get_param_dtype(path, dtype)),
                    jax.device_put({part: params}, shardings),
                )[part]
                if part == "blocks":
                    # Waiting keeps a fast reader from queuing the whole model on the device.
                    blocks.append(jax.block_until_ready(convert_inference_block(config, params)))
                else:
                    parts[part] = convert_inference_part(config, part, params)
        return cls(blocks, parts, config, token_count, mesh)

    def restore_params(self) -> Params:
        """The stored tree, on this mesh."""
        config = self.config
        with jax.set_mesh(self.mesh):
            params = {
                part: _restore_head(config, weights) if is_head(part) else weights
                for part, weights in self.parts.items()
            }
            if DRAFTER in params:
                params[DRAFTER] = _restore_drafter(config, params[DRAFTER])
            stacked = None
            for index, block in enumerate(self.blocks):
                stacked = _stack_layer(config, stacked, block, index)
        return params | {"blocks": stacked}

    def copy_to(self, mesh: Mesh) -> Self:
        """A replica on another mesh of the same shape."""
        shardings = jax.tree.map(lambda leaf: jax.NamedSharding(mesh, leaf.sharding.spec), self)
        return jax.device_put(self, shardings).replace(mesh=mesh)

    @property
    def dtype(self) -> jnp.dtype:
        return self.readout.dtype

    @property
    def readout(self) -> Float[Array, "V D"]:
        return self.parts["embedding" if self.config.tied_readout else "readout"]

    def embed_tokens(self, tokens: Int[Array, "B R"]) -> Float[Array, "B R D"]:
        return jnp.take(self.parts["embedding"], tokens, axis=0, mode="clip")

    def compute_logits(self, states: Float[Array, "B R D"]) -> Float[Array, "B R V"]:
        logits = InferenceLinear(self.readout, ("vocab", None)).multiply(states, jnp.float32)
        # Gathering once is faster than a collective in each of the sampler's reductions.
        return sharding.constrain_sharding(logits)[..., : self.token_count]


def convert_inference_part(config: ModelConfig, part: str, params: Params) -> Any:
    """Converts a top-level part other than "blocks"."""
    if part == DRAFTER:
        return _convert_drafter(config, params)
    return _convert_head(config, params) if is_head(part) else params


@functools.partial(jax.jit, static_argnums=0)
def convert_inference_block(config: ModelConfig, params: Params) -> BlockWeights:
    def fuse_projections(role: str) -> Array:
        return interleave([params[name][role] for name in _PROJECTIONS], config.kv_head_count)

    other_params = {name: params[name] for name in _UNCONVERTED if name in params}
    if config.qkv_bias:
        other_params["qkv_bias"] = fuse_projections("bias")
    feed_forward = None
    if "experts" not in params:
        gate_up = jnp.stack([params["gate"]["kernel"], params["up"]["kernel"]])
        feed_forward = InferenceFeedForward(
            _create_linear("gate", gate_up), _create_linear("down", params["down"]["kernel"])
        )
    qkv = _create_linear("query", fuse_projections("kernel"))
    output = _create_linear("output", params["output"]["kernel"])
    return BlockWeights(qkv, output, feed_forward, other_params)


def _restore_block(config: ModelConfig, weights: Any) -> Params:
    params = {name: weights.params[name] for name in _UNCONVERTED if name in weights.params}
    params["output"] = {"kernel": weights.output.matrix.T}
    fused = {"kernel": weights.qkv.matrix.T}
    if config.qkv_bias:
        fused["bias"] = weights.params["qkv_bias"]
    for role, array in fused.items():
        parts = deinterleave(array, config.qkv_group_sizes)
        for name, part in zip(_PROJECTIONS, parts, strict=True):
            params.setdefault(name, {})[role] = part
    if weights.feed_forward:
        matrices = *weights.feed_forward.gate_up.matrix, weights.feed_forward.down.matrix
        for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
            params[name] = {"kernel": matrix.T}
    return params


@functools.partial(jax.jit, static_argnums=0)
def _convert_head(config: ModelConfig, params: Params) -> HeadWeights:
    weights = HeadWeights(
        None, convert_inference_block(config, params["block"]), params["final_norm"]
    )
    if "merge" not in params:
        return weights
    return weights._replace(
        merge=_create_linear("merge", params["merge"]["kernel"]),
        merge_scales=jnp.stack([params[name]["scale"] for name in _MERGE_NORMS]),
    )


@functools.partial(jax.jit, static_argnums=0)
def _restore_head(config: ModelConfig, weights: Any) -> Params:
    params = {"block": _restore_block(config, weights.block), "final_norm": weights.final_norm}
    if weights.merge:
        params["merge"] = {"kernel": weights.merge.matrix.T}
        for name, scale in zip(_MERGE_NORMS, weights.merge_scales, strict=True):
            params[name] = {"scale": scale}
    return params


@functools.partial(jax.jit, static_argnums=0)
def _convert_drafter(config: ModelConfig, params: Params) -> BlockDrafterWeights:
    layers = [
        convert_inference_block(config.drafter_layer_config, params[name])
        for name in list_drafter_layers(config)
    ]
    merge = _create_linear("merge", params["merge"]["kernel"])
    return BlockDrafterWeights(merge, layers, [], select_unconverted(config, params))


@functools.partial(jax.jit, static_argnums=0)
def _restore_drafter(config: ModelConfig, weights: Any) -> Params:
    params = {
        name: _restore_block(config.drafter_layer_config, layer)
        for name, layer in zip(list_drafter_layers(config), weights.layers, strict=True)
    }
    return params | weights.params | {"merge": {"kernel": weights.merge.matrix.T}}


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _stack_layer(
    config: ModelConfig, stacked: Params | None, block: BlockWeights, index: int
) -> Params:
    """Writes `block` into layer `index` of `stacked`, which it allocates if that is None."""
    layer = _restore_block(config, block)
    if stacked is None:
        stacked = jax.tree.map(lambda x: jnp.zeros((config.layers, *x.shape), x.dtype), layer)
    stacked = jax.tree.map(lambda layers, x: layers.at[index].set(x), stacked, layer)
    return sharding.constrain_params(stacked)


def _create_linear(name: str, kernel: Float[Array, "*gate_up D F"]) -> InferenceLinear:
    input_axis, output_axis = sharding.WEIGHT_AXES[name]
    weight = InferenceLinear(kernel.mT, (output_axis, input_axis))
    matrix = jax.lax.with_sharding_constraint(weight.matrix, weight.get_partition_spec())
    return weight.replace(matrix=matrix)
