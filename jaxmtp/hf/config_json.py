"""Converts between `ModelConfig` and a Hugging Face config.json."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from jaxmtp.config.model import ExpertsConfig, HeadsConfig, ModelConfig
from jaxmtp.errors import UserError, require, require_integer
from jaxmtp.hf import rope_config
from jaxmtp.utils import files

GENERATION_FILE = "generation_config.json"
FILES = ("config.json", GENERATION_FILE)
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_SHAPE_KEYS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "ffn_width": "intermediate_size",
}
_DEFAULT_MISTRAL_WINDOW = 4096  # In transformers, if the key is absent.
# Keys that change the computation, each with the only value that is implemented.
_SUPPORTED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "attn_factor": 1,  # YaRN keys that some engines apply and transformers ignores.
    "extrapolation_factor": 1,
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
    "per_layer_config": {},
    "quantization_config": None,
    "mtp_hidden_states_first": False,
    "chain_hidden_post_norm": None,
}


def read_generation_config(directory: epath.Path) -> str:
    """Returns generation_config.json as JSON text, which an export copies."""
    file = directory / GENERATION_FILE
    return json.dumps(read_object(file) if file.exists() else {})


def read_config(directory: epath.Path) -> ModelConfig:
    file = directory / "config.json"
    hf_config = read_object(file)
    # As in transformers, generation_config.json overrides config.json, whose id is often stale.
    stop_ids = json.loads(read_generation_config(directory)).get("eos_token_id")
    stop_ids = hf_config.get("eos_token_id") if stop_ids is None else stop_ids
    with add_error_context(file):
        return parse_model_config(
            hf_config, [stop_ids] if isinstance(stop_ids, int) else stop_ids or []
        )


@contextlib.contextmanager
def add_error_context(file: epath.Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{file} lacks the key {error}.") from error
    except (UserError, TypeError, ValueError) as error:
        raise UserError(f"{file}: {error}") from error


def read_declared_dtype(directory: epath.Path) -> str:
    """The dtype that config.json states. The tensors may have another."""
    hf_config = read_object(directory / "config.json")
    dtype = hf_config.get("dtype") or hf_config.get("torch_dtype")
    return dtype if dtype in ("bfloat16", "float16") else "float32"


def read_object(file: epath.Path) -> dict[str, Any]:
    value = files.read_json(file)
    require(isinstance(value, dict), f"{file} must contain a JSON object.")
    return value


def parse_model_config(hf_config: Mapping[str, Any], stop_ids: list[int]) -> ModelConfig:
    family = str(hf_config.get("model_type"))
    require(
        family in _ARCHITECTURES,
        f"model_type={family!r} is not supported, only {', '.join(_ARCHITECTURES)}.",
    )
    classes = [*(hf_config.get("architectures") or ()), *(hf_config.get("auto_map") or {}).values()]
    unsupported = {name for name in classes if str(name).lower() != _ARCHITECTURES[family].lower()}
    require(
        not unsupported,
        f"{', '.join(map(str, unsupported))} is not supported, and remote code is never run.",
    )
    rope = rope_config.get_rope_parameters(hf_config)
    for name, supported in _SUPPORTED_VALUES.items():
        found = rope.get(name, hf_config.get(name))
        require(
            found in (None, supported), f"{name}={found!r} is not supported, only {supported!r}."
        )
    for name in ("layer_types", "mtp_layer_types"):
        unsupported = set(hf_config.get(name) or ()) - {"full_attention"}
        require(
            not unsupported,
            f"{name} contains {', '.join(unsupported)}, and only full_attention is supported.",
        )

    for name in (*_SHAPE_KEYS.values(), "num_attention_heads"):
        require_integer(name, hf_config[name], minimum=1)
    head_count = hf_config["num_attention_heads"]
    rope_fields = rope_config.parse_rope_fields(hf_config)
    yarn = rope_fields["yarn"]
    # Qwen's instructions for enabling YaRN leave max_position_embeddings at its original value.
    context_length = max(
        hf_config.get("max_position_embeddings") or 0, int(yarn.factor * yarn.original_length)
    )
    window = hf_config.get("sliding_window", _DEFAULT_MISTRAL_WINDOW) if family == "mistral" else 0
    if window:
        context_length = min(context_length or window, window)
    return ModelConfig(
        **{field: hf_config[hf_key] for field, hf_key in _SHAPE_KEYS.items()},
        head_dim=hf_config.get("head_dim")
        or (128 if family == "qwen3" else hf_config["hidden_size"] // head_count),
        query_heads=head_count,
        kv_heads=hf_config.get("num_key_value_heads") or head_count,
        tied_readout=hf_config.get("tie_word_embeddings", False),
        qkv_bias=family == "qwen2",
        qk_norm=family in ("qwen3", "qwen3_moe"),
        **rope_fields,
        sliding_window=window or 0,
        norm_epsilon=hf_config.get("rms_norm_eps", 1e-6),
        context_length=context_length,
        stop_tokens=tuple(dict.fromkeys(stop_ids)),
        experts=_parse_experts(hf_config) if family == "qwen3_moe" else ExpertsConfig(),
        mtp=HeadsConfig(
            depth=hf_config.get("num_mtp_layers", hf_config.get("num_nextn_predict_layers")) or 0
        ),
    )


def _parse_experts(hf_config: Mapping[str, Any]) -> ExpertsConfig:
    return ExpertsConfig(
        # transformers saves the first key, and published checkpoints have the second.
        count=hf_config.get("num_local_experts") or hf_config["num_experts"],
        active=hf_config["num_experts_per_tok"],
        ffn_width=hf_config["moe_intermediate_size"],
        renormalize=bool(hf_config.get("norm_topk_prob")),
    )


def _get_model_type(config: ModelConfig) -> str:
    """Mistral without a sliding window computes the same function as Llama, and exports as it."""
    fields = [name for name in ("qkv_bias", "qk_norm", "sliding_window") if getattr(config, name)]
    require(len(fields) <= 1, f"No exported model_type has model.{' and model.'.join(fields)}.")
    if config.experts.count:
        require(
            config.qk_norm,
            "A trunk with model.experts is exported as qwen3_moe, which requires model.qk_norm.",
        )
        return "qwen3_moe"
    if config.sliding_window:
        return "mistral"
    return "qwen2" if config.qkv_bias else "qwen3" if config.qk_norm else "llama"


def to_hf_config(config: ModelConfig) -> dict[str, Any]:
    """The trunk's config.json."""
    family = _get_model_type(config)
    expert_keys = {
        "num_experts": config.experts.count,
        "num_experts_per_tok": config.experts.active,
        "moe_intermediate_size": config.experts.ffn_width,
        "norm_topk_prob": config.experts.renormalize,
    }
    return {
        "architectures": [_ARCHITECTURES[family]],
        "model_type": family,
        **{hf_key: getattr(config, field) for field, hf_key in _SHAPE_KEYS.items()},
        "head_dim": config.head_dim,
        "num_attention_heads": config.query_head_count,
        "num_key_value_heads": config.kv_head_count,
        "tie_word_embeddings": config.tied_readout,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_epsilon,
        **rope_config.to_rope_keys(config),
        **(expert_keys if config.experts.count else {}),
        **({"sliding_window": config.sliding_window} if config.sliding_window else {}),
        **({"max_position_embeddings": config.context_length} if config.context_length else {}),
    }
