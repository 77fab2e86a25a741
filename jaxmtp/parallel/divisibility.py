"""Checks that a mesh divides a model's dimensions, and suggests the nearest valid sizes."""

import math
from collections.abc import Mapping

from jaxmtp.config.model import ModelConfig
from jaxmtp.errors import UserError, require
from jaxmtp.parallel.sharding import LOGICAL_AXIS_RULES
from jaxmtp.utils.integers import list_divisors


def check_model_divisibility(model: ModelConfig, mesh: Mapping[str, int]) -> None:
    require(
        model.experts.count or mesh["expert"] == 1, "mesh.expert must be 1 without model.experts."
    )
    check_divisibility("model.width", model.width, mesh, "width")
    _check_layer("model.", model, mesh)
    if model.drafter.layers:
        _check_layer("model.drafter.", model.drafter_layer_config, mesh)
    check_divisibility("model.vocab_size", model.vocab_size, mesh, "vocab")
    if model.experts.count:
        check_divisibility("model.experts.count", model.experts.count, mesh, "experts")
        check_divisibility("model.experts.ffn_width", model.experts.ffn_width, mesh, "ffn")


def _check_layer(prefix: str, layer: ModelConfig, mesh: Mapping[str, int]) -> None:
    kv_width = layer.kv_head_count * layer.head_dim
    check_divisibility(f"{prefix}query_heads", layer.query_head_count, mesh, "attention")
    check_divisibility(f"{prefix}kv_heads × head_dim", kv_width, mesh, "heads")
    check_divisibility(f"{prefix}ffn_width", layer.ffn_width, mesh, "ffn")


def check_divisibility(name: str, value: int, mesh: Mapping[str, int], logical_axis: str) -> None:
    axes = LOGICAL_AXIS_RULES[logical_axis]
    shard_count = math.prod(mesh[axis] for axis in axes)
    if value % shard_count == 0:
        return
    rounded_down = value - value % shard_count
    nearest_values = [n for n in (rounded_down, rounded_down + shard_count) if n]
    valid_sizes = list_divisors(math.gcd(value, math.prod(mesh.values())))
    nearest_sizes = [n for n in valid_sizes if n < shard_count][-1:]
    nearest_sizes += [n for n in valid_sizes if n > shard_count][:1]
    axes_product = " × ".join(f"mesh.{axis}" for axis in axes)
    raise UserError(
        f"{name}={value} is not divisible by {axes_product}={shard_count}. "
        f"The nearest valid values are {name}={' or '.join(map(str, nearest_values))}, and "
        f"{axes_product}={' or '.join(map(str, nearest_sizes))}."
    )
