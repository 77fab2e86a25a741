"""Which servers can run a block drafter with its target.

From the source of llama.cpp ca6e2e460e, vLLM 0.36, SGLang 1.0.1 and tpu-inference 0.35.
"""

from jaxmtp.config.model import ModelConfig
from jaxmtp.errors import UserError
from jaxmtp.hf import config_json
from jaxmtp.hf.drafter_config import has_dflash_layout

LLAMA_CPP = "llama.cpp"
VLLM = "vLLM"
SGLANG = "SGLang"
VLLM_TPU = "vLLM on TPU"


def list_servers(config: ModelConfig) -> list[str]:
    """The servers that load the drafter's layout."""
    return [LLAMA_CPP, VLLM, SGLANG] + [VLLM_TPU] * has_dflash_layout(config.drafter)


def check_servable(config: ModelConfig) -> None:
    """Raises if no server can run the model's block drafter. vLLM runs any exportable target."""
    if not config.drafter.layers:
        return
    try:
        config_json.to_hf_config(config)
    except UserError as error:
        raise UserError(f"No server could load this block drafter's target. {error}") from error


def get_server_incompatibilities(config: ModelConfig) -> dict[str, str]:
    """The servers of `list_servers` that cannot run this pair, each with the reason."""
    if not config.drafter.layers:
        return {}
    model_type = config_json.to_hf_config(config)["model_type"]
    reasons: dict[str, str] = {}
    no_taps = f"it does not expose the hidden states of a {model_type} target"
    if model_type == "qwen2":
        reasons |= dict.fromkeys((LLAMA_CPP, SGLANG), no_taps)
    has_scaled_rope = config.rope_scaling or config.yarn.factor
    if model_type not in ("llama", "qwen3"):
        reasons[VLLM_TPU] = f"its JAX DFlash model has no {model_type} target"
    elif has_scaled_rope or config.drafter_layer_config.rope_base != config.rope_base:
        reasons[VLLM_TPU] = "it replaces the drafter's RoPE with the target's, which differs"
    return {server: reasons[server] for server in list_servers(config) if server in reasons}
