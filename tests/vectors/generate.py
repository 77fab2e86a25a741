"""Writes the `qwen3-moe`, `mistral` and `yarn` vectors. Needs torch and transformers.

Usage: PYTHON_WITH_TORCH -m tests.vectors.generate
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.in_transformers import load_in_transformers

DIRECTORY = Path(__file__).parent
SEQUENCE_LENGTH = 200
COMMON_KEYS = {
    "vocab_size": 38,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "num_mtp_layers": 1,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 4,
        "norm_topk_prob": True,
    },
    "mistral": {"model_type": "mistral", "sliding_window": SEQUENCE_LENGTH},
    "yarn": {
        "model_type": "llama",
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 64,
            "beta_fast": 4.0,
            "truncate": False,
        },
    },
}
QWEN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
YARN_CONFIGS = [
    {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    {"rope_scaling": QWEN_YARN, "original_max_position_embeddings": 8192},
    *(
        {"rope_parameters": QWEN_YARN | overrides}
        for overrides in (
            {},
            {"factor": None},
            {"truncate": False},
            {"beta_fast": 16.0, "beta_slow": 2.0},
            {"beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
            {"beta_fast": 1e5, "beta_slow": 1e-10},
            {"attention_factor": 0.9, "mscale": 2.0, "mscale_all_dim": 0.5},
            {"mscale": 2.0, "mscale_all_dim": 0.5},
            {"mscale": 2.0},
        )
    ),
]


def write_model(directory, hf_keys):
    """Experts are saved as separate tensors, as published. The MTP module is dense."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON_KEYS | hf_keys))
    dense_config = AutoConfig.for_model(**COMMON_KEYS | hf_keys, mlp_only_layers=[0, 1])
    head = MtpModel(AutoModelForCausalLM.from_config(dense_config), 1).layers[0]
    for name, weight in (*model.named_parameters(), *head.named_parameters()):
        weight.uniform_(0.4, 1.6) if "norm" in name else weight.normal_(0, 0.4)
    model.save_pretrained(directory)
    tensors = load_file(directory / "model.safetensors")
    for name, weight in head.state_dict().items():
        stored_name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        tensors[f"model.layers.{model.config.num_hidden_layers}.{stored_name}"] = weight
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def compute_logits(model, inputs):
    """Both depths' logits for the last 8 targets."""
    state = model.model(inputs).last_hidden_state
    positions = torch.arange(1, inputs.shape[1])[None]
    head_state = MtpModel.from_pretrained(model).forward_layer(
        0, state[:, :-1], positions, None, input_ids=inputs[:, 1:]
    )
    return model.lm_head(torch.stack([state[:, -8:], head_state[:, -8:]]))


def write_expected(directory):
    model = load_in_transformers(directory)
    inputs = torch.randint(model.config.vocab_size, (1, SEQUENCE_LENGTH))
    expected = {
        "inputs": inputs,
        "logits": compute_logits(model, inputs),
        "greedy": model.generate(inputs[:, :-40], max_new_tokens=40, do_sample=False),
    }
    if model.config.model_type == "qwen3_moe":
        for name, weight in model.state_dict().items():
            if ".experts." in name:
                expected[f"fused/{name}"] = weight.clone()
        for layer in model.model.layers:
            layer.mlp.gate.norm_topk_prob = False
        expected["unnormalized_logits"] = compute_logits(model, inputs)
    save_file(expected, directory / "expected.safetensors")


def write_yarn_variants(path):
    lines = []
    for rope_keys in YARN_CONFIGS:
        hf_keys = {"head_dim": 32, "rope_theta": 1e6, "max_position_embeddings": 65536} | rope_keys
        # Parsed from JSON, because transformers modifies the nested objects.
        config = AutoConfig.for_model("llama", **json.loads(json.dumps(hf_keys)))
        rotary = LlamaRotaryEmbedding(config)
        expected = {"frequencies": rotary.inv_freq.tolist(), "scale": rotary.attention_scaling}
        lines.append(json.dumps({"config": hf_keys} | expected) + "\n")
    path.write_text("".join(lines))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for model_name, model_keys in MODELS.items():
        torch.manual_seed(0)
        write_model(DIRECTORY / model_name, model_keys)
        write_expected(DIRECTORY / model_name)
    write_yarn_variants(DIRECTORY / "yarn" / "variants.jsonl")
