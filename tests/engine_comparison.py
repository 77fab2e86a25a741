"""Compares jaxmtp with an inference engine that runs an export in another Python environment.

That environment imports this module too, so jaxmtp is imported only inside functions.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

PROMPTS = [
    "Write a function that reverses a string.",
    "Why is the sky blue?",
    "Tom has 12 apples and gives 5 away. How many are left?",
    "Résumé tips:\n\n  1. Keep it short",
]
MAX_NEW_TOKENS = 48


def get_prompts(use_chat):
    return [[{"role": "user", "content": prompt}] if use_chat else prompt for prompt in PROMPTS]


def tokenize_in_transformers(model_directory, use_chat):
    from transformers import PreTrainedTokenizerFast

    # PreTrainedTokenizerFast follows tokenizer.json; AutoTokenizer omits SmolLM2's digit splitting.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model_directory)
    for prompt in get_prompts(use_chat):
        if use_chat:
            yield tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        else:
            yield tokenizer(prompt)["input_ids"]


def compare_with_engine(module_name, flags, export_format):
    import jaxmtp
    from jaxmtp.decoding.prompts import encode_prompts
    from tests.helpers import ROOT, compute_relative_error

    model = jaxmtp.load(flags.model)
    with tempfile.TemporaryDirectory() as directory:
        output_file = Path(directory) / "results.json"
        model_directory = jaxmtp.export(model, Path(directory) / "model", export_format)
        command = [Path(flags.python).absolute(), "-m", module_name, f"--model={model_directory}"]
        command += [f"--output_file={output_file}", *["--chat"] * flags.chat]
        subprocess.run(command, cwd=ROOT, check=True)
        expected_results = json.loads(output_file.read_text())
    draft = expected_results[0]["draft"]
    assert bool(draft) == bool(model.config.mtp.depth), f"The engine used {draft=}."
    prompts = get_prompts(flags.chat)
    actual = jaxmtp.generate(model, prompts, MAX_NEW_TOKENS, draft=draft, batch_size=1)
    for index, (prompt_ids, expected) in enumerate(
        zip(encode_prompts(model, prompts, 1), expected_results, strict=True)
    ):
        name = f"PROMPTS[{index}] with --format={export_format}"
        assert prompt_ids == expected["ids"], f"Token IDs differ for {name}."
        assert actual.tokens[index] == expected["tokens"], f"Greedy tokens differ for {name}."
        summary = [f"{len(expected['tokens'])} tokens"]
        if "logits" in expected:
            logits = model([prompt_ids])[0, 0, -1] @ model.readout.T
            error = compute_relative_error(logits, expected["logits"])
            assert error < 1e-4, f"Logits differ for {name}: relative error {error:.1e} >= 1e-4."
            summary.append(f"logits to {error:.1e}")
        if draft:
            accepted = actual.accepted[index]
            assert accepted == expected["accepted"], (
                f"Accepted draft counts differ for {name}: {accepted} in jaxmtp, "
                f"{expected['accepted']} in the engine."
            )
            summary.append(f"{sum(accepted)} accepted drafts in {len(accepted)} rounds of {draft}")
        print(f"Equal for {name}: {', '.join(summary)}.")


def run_check(module_name, description, run_engine, export_format):
    """The command line of a check.

    Args:
      module_name: The calling module, which `--python` runs again with `--output_file`.
      description: The text of `--help`.
      run_engine: Takes an export's directory and the prompts' token IDs. Yields each prompt's
        greedy "tokens", the "draft" length, the drafts "accepted" in each round and, optionally,
        its last "logits".
      export_format: The format whose heads the engine drafts with.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", required=True)
    parser.add_argument("--chat", action="store_true")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--python", help="Python executable with the engine installed")
    mode.add_argument("--output_file", type=Path, help="runs only the engine, on an export")
    flags = parser.parse_args()
    if flags.python:
        compare_with_engine(module_name, flags, export_format)
        return
    prompts = list(tokenize_in_transformers(flags.model, flags.chat))
    results = zip(prompts, run_engine(flags.model, prompts), strict=True)
    flags.output_file.write_text(json.dumps([{"ids": ids, **result} for ids, result in results]))
