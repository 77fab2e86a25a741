"""Generate text from a prompt, with speculative decoding if that is faster."""

import argparse
import dataclasses

from jaxmtp.commands import common

_DEFAULT_MAX_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    common.add_drafter_argument(parser)
    parser.add_argument("--prompt", required=True)
    parser.add_argument(
        "--max_tokens", type=int, help=f"default: {_DEFAULT_MAX_TOKENS}, up to the context length"
    )
    parser.add_argument(
        "--draft",
        type=common.parse_draft_flag,
        default="auto",
        help=f"{common.DRAFT_HELP} (the default)",
    )
    common.add_sampling_arguments(parser)


def run_command(arguments: argparse.Namespace) -> common.CommandResult:
    with common.use_flag_names():
        return _generate_text(arguments)


def _generate_text(arguments: argparse.Namespace) -> common.CommandResult:
    sampling = common.parse_sampling_params(arguments)
    model = common.load_model(arguments, for_decoding=True)
    from jaxmtp.decoding.generation import generate
    from jaxmtp.decoding.prompts import get_max_new_tokens
    from jaxmtp.evaluation import acceptance

    prompt = common.apply_chat_flag(arguments.prompt, arguments)
    max_tokens = arguments.max_tokens
    if max_tokens is None:
        max_tokens = get_max_new_tokens(model, prompt, _DEFAULT_MAX_TOKENS)
    result = generate(
        model,
        [prompt],
        max_tokens,
        draft=arguments.draft,
        seed=arguments.seed,
        on_text=None if arguments.json else lambda _, text: print(text, end="", flush=True),
        **dataclasses.asdict(sampling),
    )
    assert result.texts
    tokens = result.tokens[0]
    accepted = result.accepted[0]
    trials = acceptance.count_trials(accepted, max(accepted, default=0))
    data = {
        "text": result.texts[0],
        "tokens": tokens,
        "accepted": accepted,
        "draft": result.draft,
        "tokens_per_round": float(acceptance.compute_rates(trials)["tokens_per_round"]),
        "tokens_per_s": len(tokens) / result.seconds,
    }
    summary = (
        f"{len(tokens)} tokens at {data['tokens_per_s']:.1f} a second, "
        f"{data['tokens_per_round']:.2f} a round with draft={result.draft}."
    )
    return common.CommandResult(data, "", summary)
