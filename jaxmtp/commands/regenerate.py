"""Replace the replies in a dataset with the model's own."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from jaxmtp.commands import common, hosts
from jaxmtp.commands.startup import configure_jax
from jaxmtp.config.option_names import use_option_names
from jaxmtp.config.schema import DataConfig
from jaxmtp.errors import require, require_integer
from jaxmtp.utils import files

if TYPE_CHECKING:
    from jaxmtp.loading import StoredModel
    from jaxmtp.training.regeneration.dataset import Summary
    from jaxmtp.training.regeneration.settings import Settings

_DEFAULT_MAX_TOKENS = 2048
_DEFAULT_MAX_LENGTH = 4096
_DATA_SETTINGS = ("text_field", *common.RECORD_SETTINGS)
_COUNT_FLAGS = ("max_tokens", "max_length", "batch_size", "records_per_file", "limit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        action="extend",
        help="files, directories, globs or URLs",
    )
    parser.add_argument(
        "--out", required=True, help="a new or empty directory, or one to resume in"
    )
    parser.add_argument("--limit", type=int, help="read only this many records")
    parser.add_argument(
        "--format",
        choices=("messages", "tokens"),
        default="messages",
        help="the output format: chats (the default), or exact input_ids and labels",
    )
    parser.add_argument(
        "--batch_size", type=int, default=64, help="maximum slots per replica (default: 64)"
    )
    parser.add_argument(
        "--records_per_file",
        type=int,
        default=256,
        help="records per output file, and the maximum lost on SIGKILL (default: 256)",
    )
    parser.add_argument(
        "--shard",
        type=hosts.parse_shard,
        default=(0, 1),
        metavar="I/N",
        help="write only every N-th file, from file I",
    )
    parser.add_argument(
        "--max_length",
        type=int,
        help=f"maximum tokens in a prompt and its reply (default: the larger of "
        f"{_DEFAULT_MAX_LENGTH} and twice --max_tokens, up to the context length)",
    )
    parser.add_argument("--seed", type=int, default=0)
    sampling = parser.add_argument_group("sampling, unless a record has a field of the same name")
    sampling.add_argument(
        "--max_tokens", type=int, help=f"maximum tokens per reply (default: {_DEFAULT_MAX_TOKENS})"
    )
    for name, type_, default in (
        ("temperature", float, 0.7),
        ("top_k", int, 0),
        ("top_p", float, 1),
    ):
        help_text = f"default: that of the model's generation_config.json, or else {default}"
        sampling.add_argument(f"--{name}", type=type_, help=help_text)
    records = parser.add_argument_group("records")
    for name in _DATA_SETTINGS:
        records.add_argument(f"--{name}", default=getattr(DataConfig, name), help=f"as data.{name}")
    hosts.add_host_arguments(parser)


def run_command(arguments: argparse.Namespace) -> common.CommandResult | None:
    with common.use_flag_names(train="--input"):
        return _regenerate_dataset(arguments)


def _regenerate_dataset(arguments: argparse.Namespace) -> common.CommandResult | None:
    _check_flags(arguments)
    data = DataConfig(tuple(arguments.input), **{n: getattr(arguments, n) for n in _DATA_SETTINGS})
    directory = files.resolve_path(arguments.out)
    configure_jax()
    import jax.numpy as jnp

    from jaxmtp.parallel import distributed
    from jaxmtp.platforms import hardware
    from jaxmtp.training.regeneration.dataset import DatasetSpec, regenerate_dataset

    distributed.initialize_distributed(arguments.coordinator, arguments.hosts, arguments.host_index)
    with distributed.exit_on_failure():
        distributed.wait_at_barrier()  # The first collective times out soonest, so it comes first.
        stored = common.open_model(arguments)
        dtype = jnp.dtype(hardware.resolve_compute_dtype(arguments.dtype)).name
        settings = _resolve_settings(arguments, stored)
        spec = DatasetSpec(
            stored, dtype, data, settings, arguments.records_per_file, arguments.limit
        )
        summary = regenerate_dataset(
            spec,
            directory,
            lambda: common.load_model(arguments, stored, for_decoding=True),
            arguments.batch_size,
            arguments.shard,
        )
    is_primary = distributed.is_primary_process()
    return _format_result(str(directory), settings, summary) if is_primary else None


def _check_flags(arguments: argparse.Namespace) -> None:
    for name in _COUNT_FLAGS:
        if (value := getattr(arguments, name)) is not None:
            require_integer(f"--{name}", value, minimum=1)
    require_integer("--seed", arguments.seed, minimum=0)
    with use_option_names({name: f"--{name}" for name in common.get_sampling_flags(arguments)}):
        common.parse_sampling_params(arguments)


def _resolve_settings(arguments: argparse.Namespace, stored: "StoredModel") -> "Settings":
    from jaxmtp.training.regeneration.settings import Settings, read_model_sampling

    max_tokens = arguments.max_tokens or _DEFAULT_MAX_TOKENS
    default_length = max(_DEFAULT_MAX_LENGTH, 2 * max_tokens)
    context_length = stored.config.context_length
    max_length = arguments.max_length or min(default_length, context_length or default_length)
    require(
        max_length <= (context_length or max_length),
        f"--max_length={max_length} exceeds the model's context length of {context_length}.",
    )
    require(
        (arguments.max_tokens or 0) < max_length,
        f"--max_tokens={max_tokens} leaves no prompt within --max_length={max_length}"
        + ", the model's context length" * (max_length == context_length)
        + f". It must be at most {max_length - 1}.",
    )
    flags = common.get_sampling_flags(arguments)
    sampling = dataclasses.replace(read_model_sampling(stored), **flags)
    return Settings(max_tokens, max_length, sampling, arguments.seed, arguments.format)


def _format_result(
    directory: str, settings: "Settings", summary: "Summary"
) -> common.CommandResult:
    from jaxmtp.training.regeneration.output import STATE_DIRECTORY
    from jaxmtp.training.regeneration.results import summarize_counts

    data = dataclasses.asdict(summary)
    counts = data.pop("counts")
    notes = []
    if counts["too_long_records"] or counts["empty_records"] or counts["dropped_turns"]:
        notes.append(f"The skipped records and turns are listed in {directory}/{STATE_DIRECTORY}.")
    if summary.missing_files:
        notes.append(f"Other shards have {summary.missing_files:,} files still to write.")
    return common.CommandResult(
        {"out": directory, **counts, **data, "sampling": dataclasses.asdict(settings.sampling)},
        f"{directory}: {summarize_counts(counts) or 'this shard has no files'}.",
        "\n".join(notes),
    )
