"""Exports a model, runs it in transformers with `use_mtp=True`, and compares with jaxmtp.

    python -m tests.in_transformers --model=MODEL --python=PYTHON_WITH_TORCH [--chat]

Asserts that prompt token IDs, logits, greedy tokens and per-round accepted draft counts match.
"""

import numpy as np

from tests.engine_comparison import MAX_NEW_TOKENS, run_check


def load_in_transformers(model_directory):
    """Loads an export as its model card shows."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    trunk_layer_count = model.config.num_hidden_layers
    depth = getattr(model.config, "num_mtp_layers", 0)
    model._keys_to_ignore_on_load_unexpected = {
        rf"model\.layers\.{trunk_layer_count + depth_index}\..*" for depth_index in range(depth)
    }
    if model.config.model_type == "qwen3_moe":
        model.config.mlp_only_layers = list(range(depth))
    return model


def run_transformers(model_directory, prompts):
    import torch
    from transformers.generation.candidate_generator import MTPCandidateGenerator

    model = load_in_transformers(model_directory)
    depth = getattr(model.config, "num_mtp_layers", 0)
    input_lengths = []
    original_get_candidates = MTPCandidateGenerator.get_candidates

    def record_input_length(self, input_ids, *args, **kwargs):
        input_lengths.append(input_ids.shape[1])
        return original_get_candidates(self, input_ids, *args, **kwargs)

    MTPCandidateGenerator.get_candidates = record_input_length
    for prompt in prompts:
        prompt_ids = torch.tensor([prompt])
        input_lengths.clear()
        output_ids = model.generate(
            prompt_ids, max_new_tokens=MAX_NEW_TOKENS, do_sample=False, use_mtp=bool(depth)
        )[0]
        yield {
            "draft": depth,
            "logits": model(prompt_ids).logits[0, -1].tolist(),
            "tokens": output_ids[len(prompt) :].tolist(),
            "accepted": (np.diff([*input_lengths[1:], len(output_ids)]) - 1).tolist(),
        }


if __name__ == "__main__":
    run_check("tests.in_transformers", __doc__, run_transformers, "transformers")
