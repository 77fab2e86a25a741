"""Converts between `BlockDrafterConfig` and a DSpark or DFlash checkpoint's config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxmtp.config.model import BlockDrafterConfig, HeadsConfig, ModelConfig
from jaxmtp.errors import require, require_integer
from jaxmtp.hf import config_json, rope_config

FINGERPRINT_KEY = "jaxmtp_target_fingerprint"
_DSPARK = "Qwen3DSparkModel"
_DFLASH = "DFlashDraftModel"
_ARCHITECTURES = (_DSPARK, _DFLASH, "DSparkDraftModel")
_NESTED_KEY = "dflash_config"
_SPECULATORS_KEY = "speculators_model_type"
# Keys that change the computation, each with the values that are implemented.
_SUPPORTED_VALUES = {
    "model_type": ("qwen3", "qwen3_moe", "qwen2", "llama"),  # Its layers are always Qwen3's.
    "markov_head_type": ("vanilla",),
    "projector_type": ("dflash", "dspark"),
    "attention_mode": ("gqa",),
    "causal": (False,),
    "is_causal": (False,),
    "use_swa": (False,),
    "dspark_bonus_anchor": (False,),
    "use_aux_hidden_state": (True,),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
    "use_gemma_norm": (False,),
    "zero_centered_gamma": (False,),
    "logit_scale": (1,),
    "output_multiplier": (1,),
    "input_embedding_scale": (1,),
    "attention_value_scale": (1,),
    "final_logit_softcapping": (0,),
}
# The keys that `dflash_config` may set. Each successor of DFlash adds its own there.
_NESTED_KEYS = {
    *_SUPPORTED_VALUES,
    *("block_size", "mask_token", "mask_token_id", "target_layer_ids", "num_target_layers"),
    *("markov_rank", "enable_confidence_head", "confidence_head_with_markov"),
    *("sample_from_anchor", "confidence_head_alpha", "num_anchors"),
}
_UNSCALED_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}


def is_drafter_config(hf_config: Mapping[str, Any]) -> bool:
    """Also true of variants that `attach_drafter_config` rejects."""
    architectures = str(hf_config.get("architectures")).lower()
    has_key = any(key in hf_config for key in (_NESTED_KEY, _SPECULATORS_KEY))
    return has_key or "dspark" in architectures or "dflash" in architectures


def has_dflash_layout(drafter: BlockDrafterConfig) -> bool:
    return not (drafter.markov_rank or drafter.confidence_head or drafter.sample_from_anchor)


def to_drafter_config(config: ModelConfig) -> dict[str, Any]:
    drafter = config.drafter
    layer_config = dataclasses.replace(
        config.drafter_layer_config, context_length=config.context_length
    )
    hf_config = config_json.to_hf_config(layer_config) | {
        "attention_bias": False,
        "layer_types": ["full_attention"] * drafter.layers,
        "block_size": drafter.block_size,
        "num_target_layers": config.layers,
    }
    inputs = {
        "mask_token_id": config.drafter_mask_token,
        "target_layer_ids": list(config.drafter_taps),
    }
    if has_dflash_layout(drafter):
        return hf_config | {"architectures": [_DFLASH], _NESTED_KEY: inputs}
    return hf_config | {
        "architectures": [_DSPARK],
        **inputs,
        "sample_from_anchor": drafter.sample_from_anchor,
        "markov_rank": drafter.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": drafter.confidence_head,
        "confidence_head_with_markov": drafter.confidence_head,
    }


def attach_drafter_config(target: ModelConfig, hf_config: Mapping[str, Any]) -> ModelConfig:
    """Returns `target` with the drafter that `hf_config` describes, and without MTP heads."""
    settings = _flatten_layout(hf_config)
    _check_supported(settings)
    # The two families have different defaults for head_dim.
    model_type = "qwen3" if settings.get("model_type") == "qwen3" else "llama"
    family = {"model_type": model_type, "architectures": None, "auto_map": None}
    layer_config = config_json.parse_model_config(settings | family, [])
    _check_target_shape(settings, target)
    for key in ("block_size", "mask_token_id"):
        require_integer(key, settings[key], 0)
    require(settings["target_layer_ids"], "target_layer_ids must not be empty.")
    for layer_index in settings["target_layer_ids"]:
        require_integer("Each of target_layer_ids", layer_index, 0)
    drafter = BlockDrafterConfig(
        layers=layer_config.layers,
        block_size=settings["block_size"],
        target_layers=tuple(settings["target_layer_ids"]),
        markov_rank=settings.get("markov_rank") or 0,
        confidence_head=bool(settings.get("enable_confidence_head")),
        sample_from_anchor=bool(settings["sample_from_anchor"]),
        mask_token=settings["mask_token_id"],
        ffn_width=layer_config.ffn_width,
        head_dim=layer_config.head_dim,
        query_heads=layer_config.query_head_count,
        kv_heads=layer_config.kv_head_count,
        rope_base=layer_config.rope_base,
        norm_epsilon=layer_config.norm_epsilon,
    )
    config = dataclasses.replace(target, mtp=HeadsConfig(depth=0), drafter=drafter)
    config.check_drafter()
    return config


def _flatten_layout(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Converts any supported layout to DeepSpec's flat keys."""
    if _SPECULATORS_KEY in hf_config:
        algorithm = hf_config[_SPECULATORS_KEY]
        require(
            algorithm in ("dspark", "dflash"),
            f"{_SPECULATORS_KEY}={algorithm!r} is not supported, only dspark and dflash.",
        )
        # Loaders disagree on DSpark's default for this key in this layout, so it gets none.
        defaults = {"sample_from_anchor": False} if algorithm == "dflash" else {}
        taps = [index - 1 for index in hf_config["aux_hidden_state_layer_ids"]]
        layer_settings = hf_config["transformer_layer_config"]
        overrides = {"target_layer_ids": taps, "model_type": layer_settings.get("model_type")}
        return {**defaults, **layer_settings, **hf_config, **overrides}

    architecture = ", ".join(hf_config["architectures"])
    require(
        architecture in _ARCHITECTURES,
        f"The architecture {architecture} is not supported, only {', '.join(_ARCHITECTURES)}.",
    )
    nested = dict(hf_config.get(_NESTED_KEY) or {})
    for key, value in nested.items():
        require(
            key in _NESTED_KEYS or not value,
            f"{_NESTED_KEY}.{key}={value!r} is not supported: it belongs to a variant such as "
            "DFlash2.",
        )
        require(
            hf_config.get(key) in (None, value),
            f"{_NESTED_KEY}.{key}={value!r} contradicts {key}={hf_config.get(key)!r}.",
        )
    return {"sample_from_anchor": architecture != _DFLASH, **hf_config, **nested}


def _check_supported(settings: Mapping[str, Any]) -> None:
    for key, supported in _SUPPORTED_VALUES.items():
        require(
            settings.get(key) in (None, *supported),
            f"{key}={settings.get(key)!r} is not supported, only "
            f"{' or '.join(map(repr, supported))}.",
        )
    draft_vocab_size = settings.get("draft_vocab_size")
    require(
        draft_vocab_size in (None, settings["vocab_size"]),
        f"draft_vocab_size={draft_vocab_size} differs from vocab_size={settings['vocab_size']}, "
        "and a reduced draft vocabulary is not supported.",
    )
    rope = rope_config.get_rope_parameters(settings)
    is_default = rope.get("rope_type", rope.get("type", "default")) == "default"
    require(
        is_default and rope.keys() <= _UNSCALED_ROPE_KEYS,
        f"A drafter with scaled RoPE is not supported, and its RoPE parameters are {rope}.",
    )


def _check_target_shape(settings: Mapping[str, Any], target: ModelConfig) -> None:
    target_values = {
        "hidden_size": target.width,
        "target_hidden_size": target.width,
        "vocab_size": target.vocab_size,
        "num_target_layers": target.layers,
    }
    for key, expected in target_values.items():
        require(
            settings.get(key) in (None, expected),
            f"The drafter is for another target: {key}={settings.get(key)}, and this target "
            f"requires {expected}.",
        )
