"""Exports a block drafter and its target, serves them with llama.cpp, and compares with jaxmtp.

    python -m tests.in_llama_cpp --model=RUN --server=PATH_TO_LLAMA_SERVER \\
        --python=PYTHON_WITH_TORCH --prompts=FILE [--chat]

Asserts, in float32, that the server drafts, that its greedy tokens equal the target's own, and that
its tokens per round is within 3% of what `jaxmtp evaluate` reports.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jaxmtp
from jaxmtp.commands import common, evaluate
from jaxmtp.decoding.prompts import encode_prompts
from jaxmtp.evaluation import acceptance
from jaxmtp.hf.drafter_config import has_dflash_layout
from jaxmtp.main import parse_arguments

HOST = "127.0.0.1"
CONVERTER = "convert_hf_to_gguf.py"
TOLERANCE = 0.03
TIMEOUT_SECONDS = 600
# The server logs this for each round, if LLAMA_TRACE is set.
ROUND_PATTERN = re.compile(r"accepted +(\d+)/ *\d+ draft tokens")


def read_prompt_ids(flags):
    """Returns the model and the prompts' token ids, as `jaxmtp evaluate` reads them."""
    argv = ["evaluate", f"--model={flags.model}", "--dtype=float32", "--prompts", *flags.prompts]
    argv += [f"--{name}={value}" for name in ("drafter", "limit") if (value := vars(flags)[name])]
    arguments = parse_arguments(argv + ["--chat"] * flags.chat)
    stored = common.open_model(arguments)
    texts = evaluate.read_prompt_files(stored, arguments)
    prompts = [common.apply_chat_flag(text, arguments) for file in texts.values() for text in file]
    model = common.load_model(arguments, stored)
    return model, encode_prompts(model, prompts, flags.max_tokens)


def convert_to_gguf(model, directory, flags):
    """Writes target.gguf and drafter.gguf."""
    jaxmtp.export(model, directory / "drafter", "dspark", dtype="float32")
    jaxmtp.export(model, directory / "target", trunk_only=True)
    for name, options in (
        ("target", []),
        ("drafter", ["--target-model-dir", directory / "target"]),
    ):
        command = [flags.python, flags.converter, directory / name, *options]
        command += ["--outtype", "f32", "--outfile", directory / f"{name}.gguf"]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert not result.returncode, f"Converting the {name} failed:\n{result.stderr[-3000:]}"


def send_request(port, path, body=None):
    connection = http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)
    with contextlib.closing(connection):
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"{path} returned {response.status}: {response.read()!r}")
        return json.load(response)


@contextlib.contextmanager
def start_server(command, log_file):
    """Yields the server's port once it has loaded its models."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", HOST, "--port", port, "--offline", "--no-webui"]
    environment = os.environ | {"LLAMA_TRACE": "1"}
    with (
        log_file.open("w") as log,
        subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=environment
        ) as server,
    ):
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not is_ready(port):
                is_loading = server.poll() is None and time.monotonic() < deadline
                assert is_loading, f"llama-server did not start:\n{log_file.read_text()[-3000:]}"
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def is_ready(port):
    try:
        return bool(send_request(port, "/health"))
    except ConnectionError:
        return False


def run_server(flags, directory, prompts, draft_options=()):
    """Returns each prompt's response, and the drafts accepted in every round of all of them."""
    context_length = max(map(len, prompts)) + flags.max_tokens + 256  # With space for a block.
    command = [flags.server, "-m", directory / "target.gguf", "-c", context_length, "-np", 1]
    command += ["-t", flags.threads, "-fa", "off", "-ctk", "f32", "-ctv", "f32", *draft_options]
    request = {"n_predict": flags.max_tokens, "temperature": 0, "repeat_penalty": 1}
    request |= {"cache_prompt": False, "return_tokens": True}
    log_file = directory / "server.log"
    with start_server(command, log_file) as port:
        responses = [send_request(port, "/completion", request | {"prompt": p}) for p in prompts]
    return responses, list(map(int, ROUND_PATTERN.findall(log_file.read_text(errors="replace"))))


def split_rounds(responses, accepted_counts, max_tokens):
    """Yields each response's accepted drafts per round, in the convention of `jaxmtp.generate`.

    There, a round of n tokens has n - 1 accepted drafts. The server also counts drafts from a stop
    token on, and has no round for the last token that `n_predict` allows.
    """
    remaining_counts = iter(accepted_counts)
    for response in responses:
        rounds = []
        unreported_count = response["timings"].get("draft_n_accepted", 0)
        token_count = len(response["tokens"]) - 1  # The first token comes from the prefill.
        while token_count:
            has_drafts = token_count > 1 or len(response["tokens"]) < max_tokens
            count = next(remaining_counts, None) if has_drafts else 0
            assert count is not None, "The server's log has too few rounds for its tokens."
            unreported_count -= count
            rounds.append(min(count, token_count - 1))
            token_count -= rounds[-1] + 1
        assert not unreported_count, "The server's log disagrees with its draft_n_accepted."
        yield rounds


def compute_tokens_per_s(responses):
    timings = [response["timings"] for response in responses]
    return 1000 * sum(t["predicted_n"] for t in timings) / sum(t["predicted_ms"] for t in timings)


def compare_with_llama_cpp(flags):
    model, prompts = read_prompt_ids(flags)
    draft = flags.draft or model.config.draft_depth
    method = "dflash" if has_dflash_layout(model.config.drafter) else "dspark"
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        convert_to_gguf(model, directory, flags)
        options = ["-md", directory / "drafter.gguf", "--spec-type", f"draft-{method}"]
        options += ["--spec-draft-n-max", draft, "-ctkd", "f32", "-ctvd", "f32"]
        drafted, accepted_counts = run_server(flags, directory, prompts, options)
        baseline, _ = run_server(flags, directory, prompts)
    print(
        f"llama.cpp decodes {compute_tokens_per_s(drafted):.1f} tokens/s with draft={draft}, and "
        f"{compute_tokens_per_s(baseline):.1f} without the drafter."
    )
    # A drafter that the server cannot use is not an error there.
    draft_count = sum(response["timings"].get("draft_n", 0) for response in drafted)
    assert draft_count, "The server verified no drafts."

    expected_tokens = jaxmtp.generate(model, prompts, flags.max_tokens, draft=0).tokens
    for index, expected in enumerate(expected_tokens):
        for name, responses in (("with", drafted), ("without", baseline)):
            assert responses[index]["tokens"] == expected, (
                f"Greedy tokens differ for prompt {index} {name} the drafter: "
                f"{responses[index]['tokens']} in llama.cpp, {expected} in jaxmtp."
            )
    token_count = sum(map(len, expected_tokens))
    print(f"Equal: {token_count} greedy tokens for {len(prompts)} prompts.")

    rounds = split_rounds(drafted, accepted_counts, flags.max_tokens)
    trials = sum(acceptance.count_trials(counts, draft) for counts in rounds)
    actual = acceptance.compute_rates(trials)["tokens_per_round"]
    metrics = jaxmtp.evaluate_drafts(model, prompts, flags.max_tokens, draft=draft)
    expected = metrics["tokens_per_round"]
    summary = f"{actual:.4f} tokens per round in llama.cpp, and {expected:.4f} in jaxmtp"
    assert abs(actual / expected - 1) <= TOLERANCE, f"{summary}, differ by over {TOLERANCE:.0%}."
    print(f"Within {TOLERANCE:.0%}: {summary}, from {draft_count} drafts.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a drafter's run, or --drafter's target")
    common.add_drafter_argument(parser)
    parser.add_argument("--server", type=Path, required=True, help="the llama-server executable")
    parser.add_argument("--converter", help=f"default: {CONVERTER} in a parent of --server")
    parser.add_argument("--python", default=sys.executable, help="runs the converter")
    parser.add_argument("--prompts", nargs="+", required=True)
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--limit", type=int, help="take only the first prompts of each file")
    parser.add_argument("--max_tokens", type=int, default=64)
    parser.add_argument("--draft", type=int, help="drafts per round (default: the whole block)")
    parser.add_argument("--threads", type=int, default=-1, help="default: the server's")
    flags = parser.parse_args()
    flags.server = flags.server.resolve()
    if not flags.server.is_file():
        parser.error(f"--server={flags.server} is not a file.")
    candidates = (directory / CONVERTER for directory in flags.server.parents)
    flags.converter = flags.converter or next(filter(Path.is_file, candidates), None)
    if not flags.converter:
        parser.error(f"No parent of --server contains {CONVERTER}. Pass it as --converter.")
    try:
        compare_with_llama_cpp(flags)
    except jaxmtp.UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
