"""Converts between `ModelConfig`'s RoPE fields and those of a Hugging Face config.json."""

import math
from collections.abc import Mapping
from typing import Any

from jaxmtp.config.model import ModelConfig, YarnConfig
from jaxmtp.errors import require

_ROPE_TYPES = ("default", "llama3", "yarn")
_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH_KEY)


def get_rope_parameters(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE object in either schema, with transformers' precedence."""
    rope = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    require(isinstance(rope, dict), f"The RoPE parameters must be a JSON object, not {rope!r}.")
    if _ORIGINAL_LENGTH_KEY in hf_config:
        return rope | {_ORIGINAL_LENGTH_KEY: hf_config[_ORIGINAL_LENGTH_KEY]}
    return rope


def parse_rope_fields(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `rope_base`, `rope_scaling` and `yarn`, as arguments of `ModelConfig`."""
    rope = get_rope_parameters(hf_config)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require(
        rope_type in _ROPE_TYPES,
        f"rope_type={rope_type!r} is not supported, only {', '.join(_ROPE_TYPES)}.",
    )
    rope_bases = (
        rope.get("rope_theta"),
        (hf_config.get("rope_parameters") or {}).get("rope_theta"),
        hf_config.get("rope_theta"),
    )
    return {
        "rope_base": float(next(filter(None, rope_bases), 10_000)),
        "rope_scaling": tuple(float(rope[key]) for key in _LLAMA3_KEYS if rope_type == "llama3"),
        "yarn": _parse_yarn(rope, hf_config) if rope_type == "yarn" else YarnConfig(),
    }


def _parse_yarn(rope: Mapping[str, Any], hf_config: Mapping[str, Any]) -> YarnConfig:
    original_length = rope.get(_ORIGINAL_LENGTH_KEY) or hf_config["max_position_embeddings"]
    factor = rope["factor"]
    if factor is None:
        factor = hf_config["max_position_embeddings"] / original_length
    require(factor >= 1, f"YaRN's factor must be at least 1, not {factor}.")
    attention_factor = rope.get("attention_factor")
    if attention_factor is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        slope = 0.1 * math.log(factor)
        attention_factor = (1 + slope * rope["mscale"]) / (1 + slope * rope["mscale_all_dim"])
    require(attention_factor != 0, "YaRN's attention_factor must be positive or null, not 0.")
    return YarnConfig(
        factor=float(factor),
        original_length=int(original_length),
        beta_fast=float(rope.get("beta_fast") or YarnConfig.beta_fast),
        beta_slow=float(rope.get("beta_slow") or YarnConfig.beta_slow),
        attention_factor=float(attention_factor or 0),
        truncate=bool(rope.get("truncate", True)),
    )


def to_rope_keys(config: ModelConfig) -> dict[str, Any]:
    """The keys of config.json, in both the old and the new schema."""
    scaling: dict[str, Any] = {}
    if config.rope_scaling:
        *factors, length = config.rope_scaling
        scaling = {"rope_type": "llama3"}
        scaling |= zip(_LLAMA3_KEYS, [*factors, int(length)], strict=True)
    elif config.yarn.factor:
        scaling = {
            "rope_type": "yarn",
            "factor": config.yarn.factor,
            _ORIGINAL_LENGTH_KEY: config.yarn.original_length,
        }
        # Defaults are omitted, because not every loader implements these keys.
        for key in ("beta_fast", "beta_slow", "attention_factor", "truncate"):
            if getattr(config.yarn, key) != getattr(YarnConfig, key):
                scaling[key] = getattr(config.yarn, key)
    return {
        "rope_theta": config.rope_base,
        **({"rope_scaling": scaling} if scaling else {}),
        "rope_parameters": {"rope_type": "default", **scaling, "rope_theta": config.rope_base},
    }
