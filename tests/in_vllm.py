"""Exports a model with `--format=vllm`, runs it in vLLM in float32, and compares with jaxmtp.

    python -m tests.in_vllm --model=MODEL --python=PYTHON_WITH_VLLM [--chat]

Asserts that the greedy tokens and each round's accepted draft count match.
"""

import json
import os
from pathlib import Path

import numpy as np

from tests.engine_comparison import MAX_NEW_TOKENS, run_check

ENVIRONMENT_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB.
    # An engine in this process returns from `step` after every round.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def run_vllm(model_directory, prompts):
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import vllm
    from vllm.platforms import current_platform

    draft_directory = Path(model_directory) / "draft"
    speculative_config = None
    draft = 0
    if draft_directory.exists():
        draft_config = json.loads((draft_directory / "config.json").read_text())
        # CPUs use Model Runner V1, whose later drafts differ from jaxmtp's: it repeats module 1.
        draft = 1 if current_platform.is_cpu() else draft_config["num_nextn_predict_layers"]
        speculative_config = {
            "method": "mtp",
            "model": str(draft_directory),
            "num_speculative_tokens": draft,
        }
    engine = vllm.LLM(
        model_directory, dtype="float32", enforce_eager=True, speculative_config=speculative_config
    ).llm_engine
    sampling_params = vllm.SamplingParams(temperature=0, max_tokens=MAX_NEW_TOKENS)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling_params)
        token_ids = []
        output_lengths = []
        while engine.has_unfinished_requests():
            for request_output in engine.step():
                token_ids = list(request_output.outputs[0].token_ids)
                output_lengths.append(len(token_ids))
        yield {
            "tokens": token_ids,
            "accepted": (np.diff(output_lengths) - 1).tolist(),
            "draft": draft,
        }


if __name__ == "__main__":
    run_check("tests.in_vllm", __doc__, run_vllm, "vllm")
