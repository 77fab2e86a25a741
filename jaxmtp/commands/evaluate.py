"""Measure the drafts' acceptance and speedup, perplexity, or scores on benchmarks."""

import argparse
from typing import TYPE_CHECKING, Any

from jaxmtp.commands import common, saving, tables
from jaxmtp.config.user_code import is_reference
from jaxmtp.errors import UserError, require

if TYPE_CHECKING:
    from jaxmtp.evaluation.tasks import TaskSuite
    from jaxmtp.language_model import Model
    from jaxmtp.loading import StoredModel

_DECODING_FLAGS = ("max_tokens", "temperature", "top_k", "top_p", "seed")
# The flags that determine each kind of result.
_RECORD_FLAGS = (*common.RECORD_SETTINGS, *common.CHAT_SETTINGS)
_PROMPT_FLAGS = (
    "prompts",
    "field",
    "limit",
    "prompt_tokens",
    "chat",
    "draft",
    *_DECODING_FLAGS,
    *_RECORD_FLAGS,
)
_DATA_FLAGS = ("data", "field", "limit", *_RECORD_FLAGS)
_TASK_FLAGS = ("tasks", "task_data", "limit", "fewshot", "samples", *_DECODING_FLAGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    common.add_drafter_argument(parser)
    saving.add_save_argument(parser)
    parser.add_argument("--limit", type=int, help="take only the first rows of each file or task")
    common.add_record_arguments(parser)
    parser.add_argument(
        "--seq_len", type=int, help="the maximum context length for --data and --tasks"
    )

    drafts = parser.add_argument_group("drafts")
    drafts.add_argument(
        "--prompts", nargs="*", help="files or globs, with a prompt on each line or record"
    )
    drafts.add_argument(
        "--prompt_tokens", type=int, help="truncate each prompt, or each message of a chat"
    )
    drafts.add_argument("--max_tokens", type=int, help="default: 64, or the task's own")
    drafts.add_argument(
        "--draft",
        type=common.parse_draft_flag,
        help=f"{common.DRAFT_HELP} (default: a chain of all the heads, or auto for tasks)",
    )
    common.add_sampling_arguments(drafts)

    text = parser.add_argument_group("perplexity")
    text.add_argument("--data", nargs="+", help="files or globs of documents")

    tasks = parser.add_argument_group("benchmarks, which need the eval extra")
    tasks.add_argument(
        "--tasks",
        help="comma-separated: zero_shot, lambada, gsm8k, math500, humaneval, mbpp, "
        "or lm-eval task names",
    )
    tasks.add_argument(
        "--task_data", nargs="+", metavar="TASK=PATH", help="read local files, and not the hub"
    )
    tasks.add_argument("--fewshot", type=int, help="examples in a prompt (default: the task's)")
    tasks.add_argument("--samples", type=int, default=1, help="samples per problem, for pass@k")
    tasks.add_argument("--batch_size", type=int, default=32, help="sequences per decoding batch")
    tasks.add_argument(
        "--run_code",
        action="store_true",
        help="let humaneval and mbpp run the model's code, with your privileges. Use a container",
    )


def check_arguments(arguments: argparse.Namespace) -> None:
    has_input = arguments.prompts or arguments.data or arguments.tasks
    require(has_input, "Give at least one of --prompts, --data and --tasks.")
    for name in ("limit", "prompt_tokens", "max_tokens", "seq_len", "batch_size"):
        value = getattr(arguments, name)
        require(value is None or value >= 1, f"--{name} must be at least 1.")
    require(arguments.tasks or not arguments.task_data, "--task_data needs --tasks.")
    require(not (arguments.chat and arguments.tasks), "--chat is for --prompts, and not --tasks.")
    require(
        not (arguments.save and arguments.drafter) or is_reference(arguments.drafter),
        "--save stores results as those of --model's run, so it cannot be used with --drafter.",
    )
    for pair in arguments.task_data or ():
        require("=" in pair, f"--task_data takes TASK=PATH, as in gsm8k={pair}.")
    common.parse_sampling_params(arguments)
    from jaxmtp.data.sources import find_files

    find_files(arguments.prompts or (), "--prompts")
    find_files(arguments.data or (), "--data")


def run_command(arguments: argparse.Namespace) -> common.CommandResult:
    with common.use_flag_names(train="--data", text_field="--field"):
        return _evaluate_model(arguments)


def _evaluate_model(arguments: argparse.Namespace) -> common.CommandResult:
    check_arguments(arguments)
    # Validate all inputs before loading the weights.
    save = saving.create_result_saver(arguments)
    suite = load_suite(arguments)
    stored = common.open_model(arguments)
    texts = read_prompt_files(stored, arguments)
    model = common.load_model(arguments, stored)
    data = {}
    sections: list[str] = []
    if texts:
        data["files"] = _evaluate_prompts(model, texts, arguments)
        save("prompts", _PROMPT_FLAGS, data["files"])
        sections += map(tables.format_drafts, data["files"], data["files"].values())
    if arguments.data:
        from jaxmtp.evaluation.perplexity import perplexity

        options = common.get_record_settings(arguments) | {"limit": arguments.limit}
        data["data"] = perplexity(model, arguments.data, arguments.seq_len, **options)
        save("data", _DATA_FLAGS, data["data"], seq_len=model.resolve_seq_len(arguments.seq_len))
        sections.append(tables.format_perplexities(data["data"]))
    if suite:
        from jaxmtp.evaluation.harness import HarnessModel

        options = {name: getattr(arguments, name) for name in ("seq_len", "batch_size", "seed")}
        harness_model = HarnessModel(model, draft=arguments.draft or "auto", **options)
        data["tasks"] = suite.run(harness_model, arguments.limit)
        save("tasks", _TASK_FLAGS, data["tasks"], seq_len=harness_model.max_length)
        sections.append(tables.format_tasks(data["tasks"]))
    return common.CommandResult(data, "\n\n".join(sections))


def read_prompt_files(stored: "StoredModel", arguments: argparse.Namespace) -> dict[str, list]:
    from jaxmtp.data.evaluation_settings import resolve_data_settings
    from jaxmtp.data.normalization import Normalizer
    from jaxmtp.data.prompts import read_prompts
    from jaxmtp.data.sources import find_files

    overrides = common.get_record_settings(arguments)
    prompts = {}
    overrides["prompt_field"] = arguments.field or arguments.prompt_field
    has_template = bool(stored.tokenizer and stored.tokenizer.chat_templates)
    for file in find_files(arguments.prompts or (), "--prompts"):
        data = resolve_data_settings(stored.data_config, file, overrides)
        normalizer = Normalizer(data, has_template, True, has_chat_prompts=arguments.chat)
        prompts[file.path] = read_prompts(file, normalizer, arguments.limit)
    return prompts


def _evaluate_prompts(model: "Model", texts: dict[str, list], arguments: argparse.Namespace) -> Any:
    from jaxmtp.decoding.prompts import encode_prompts
    from jaxmtp.evaluation.speculation import evaluate_drafts

    prompts = {}
    max_tokens = arguments.max_tokens or 64
    for path in texts:  # Every file is checked before any is timed.
        file_prompts = [common.apply_chat_flag(text, arguments) for text in texts[path]]
        try:
            prompts[path] = encode_prompts(model, file_prompts, max_tokens, arguments.prompt_tokens)
        except UserError as error:
            raise UserError(f"{path}: {error} (--prompt_tokens truncates prompts.)") from error
    options = common.get_sampling_flags(arguments) | {
        "draft": arguments.draft,
        "seed": arguments.seed,
    }
    return {
        path: evaluate_drafts(model, ids, max_tokens, **options) for path, ids in prompts.items()
    }


def load_suite(arguments: argparse.Namespace) -> "TaskSuite | None":
    if not arguments.tasks:
        return None
    from jaxmtp.evaluation.tasks import TaskSuite

    generation = common.get_sampling_flags(arguments)
    if "temperature" in generation:
        generation["do_sample"] = generation["temperature"] > 0
    if arguments.max_tokens:
        generation["max_gen_toks"] = arguments.max_tokens
    return TaskSuite.load(
        [name.strip() for name in arguments.tasks.split(",") if name.strip()],
        dict(pair.split("=", 1) for pair in arguments.task_data or ()),
        fewshot=arguments.fewshot,
        samples=arguments.samples,
        generation=generation,
        run_code=arguments.run_code,
    )
