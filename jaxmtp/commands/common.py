"""Flags and helpers that the subcommands share."""

import argparse
import contextlib
import dataclasses
import typing
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import rich.console
import rich.table
import rich.text

from jaxmtp.commands.startup import configure_jax
from jaxmtp.config.decoding import DraftConfig, SamplingParams
from jaxmtp.config.model import Precision
from jaxmtp.config.option_names import use_option_names
from jaxmtp.config.parsing import list_presets, resolve_config
from jaxmtp.config.schema import Config, DataConfig, MeshConfig
from jaxmtp.errors import UserError, require

if typing.TYPE_CHECKING:
    from jaxmtp.decoding.prompts import Prompt
    from jaxmtp.language_model import Model
    from jaxmtp.loading import StoredModel

MODEL_HELP = "a run's workdir, a Hugging Face directory or a hub name"
DRAFT_HELP = (
    "0 for none, 3 for a chain, 4,2,1 for a tree, 3@8192 to draft from fewer tokens, or auto"
)
_UNWRAPPED_WIDTH = 10_000
RECORD_SETTINGS = ("prompt_field", "completion_field", "prompt_template")
CHAT_SETTINGS = ("chat_template", "chat_template_kwargs")


class CommandResult(NamedTuple):
    data: dict[str, Any]  # What `--json` prints.
    text: str
    stderr_message: str = ""  # For standard error, after the text.
    status: int = 0


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        help=f"a config file or a preset ({', '.join(list_presets())}). "
        "--config.NAME=VALUE overrides one field, as in --config.objective.name=mtp",
    )
    parser.set_defaults(takes_settings=True)


def parse_config(arguments: argparse.Namespace) -> Config:
    return resolve_config(arguments.config, arguments.settings)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument(
        "--dtype",
        choices=typing.get_args(Precision),
        default="auto",
        help="the dtype of parameters and matmuls (default: bfloat16 if the device supports it)",
    )
    parser.add_argument(
        "--tensor",
        type=int,
        help="shard the weights over this many devices (default: 1, or what decoding needs)",
    )
    parser.add_argument(
        "--chat_template", default="", help="the name of a tokenizer's template, or a Jinja file"
    )
    parser.add_argument(
        "--chat_template_kwargs",
        default="",
        metavar="JSON",
        help="""the template's variables, such as '{"enable_thinking": false}'""",
    )


def add_drafter_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--drafter",
        help="a DSpark or DFlash checkpoint for --model, as a directory or a hub name, or the "
        "model's custom drafter, as MODULE:CLASS",
    )


def open_model(arguments: argparse.Namespace) -> "StoredModel":
    """Reads `--model`'s config and tokenizer, and applies the chat flags to the latter."""
    chat = DataConfig(**{name: getattr(arguments, name) for name in CHAT_SETTINGS})
    configure_jax()
    from jaxmtp import loading

    stored = loading.open_model(arguments.model, getattr(arguments, "drafter", None))
    if not stored.tokenizer:
        return stored
    tokenizer = stored.tokenizer.configure_chat(chat.chat_template, chat.chat_template_kwargs)
    return dataclasses.replace(stored, tokenizer=tokenizer)


def load_model(
    arguments: argparse.Namespace, stored: "StoredModel | None" = None, for_decoding: bool = False
) -> "Model":
    stored = stored or open_model(arguments)
    import jax

    from jaxmtp.decoding.placement import load_for_decoding
    from jaxmtp.parallel import sharding
    from jaxmtp.parallel.divisibility import check_model_divisibility
    from jaxmtp.platforms import hardware

    tensor_size = 1 if arguments.tensor is None else arguments.tensor
    device_count = jax.local_device_count()
    require(1 <= tensor_size <= device_count, f"--tensor must be from 1 to {device_count} here.")
    mesh = sharding.make_mesh(MeshConfig(tensor=tensor_size), jax.local_devices()[:tensor_size])
    check_model_divisibility(stored.config, mesh.shape)
    dtype = hardware.resolve_compute_dtype(arguments.dtype)
    if for_decoding:
        return load_for_decoding(stored, dtype, arguments.tensor or 0)
    with jax.set_mesh(mesh if tensor_size > 1 else None):
        return stored.load(dtype)


def add_sampling_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--temperature", type=float, help="default: 0, which is greedy")
    parser.add_argument("--top_k", type=int, help="default: 0, which disables it")
    parser.add_argument("--top_p", type=float, help="default: 1, which disables it")
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's message")
    parser.add_argument("--seed", type=int, default=0)


def parse_draft_flag(text: str) -> DraftConfig | str:
    try:
        return text if text == "auto" else DraftConfig.parse(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(error) from error


def apply_chat_flag(prompt: "Prompt", arguments: argparse.Namespace) -> "Prompt":
    is_message = arguments.chat and isinstance(prompt, str) and prompt
    return [{"role": "user", "content": prompt}] if is_message else prompt


def get_sampling_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the sampling flags that the user set."""
    flags = {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(SamplingParams)
    }
    return {name: value for name, value in flags.items() if value is not None}


def parse_sampling_params(arguments: argparse.Namespace) -> SamplingParams:
    return SamplingParams(**get_sampling_flags(arguments))


def add_record_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("records, which are read with the run's own data settings")
    group.add_argument("--field", default="", help="the field of a record to read")
    for name in RECORD_SETTINGS:
        group.add_argument(f"--{name}", default="", help=f"overrides data.{name}")


def get_record_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"text_field": arguments.field} | {n: getattr(arguments, n) for n in RECORD_SETTINGS}


def use_flag_names(**flags: str) -> contextlib.AbstractContextManager[None]:
    """Makes errors name each field of `DataConfig` by its flag: `flags`' entry, or else --FIELD."""
    names = (field.name for field in dataclasses.fields(DataConfig))
    return use_option_names({f"data.{name}": flags.get(name, f"--{name}") for name in names})


def format_table(rows: Iterable[Sequence[object]]) -> str:
    grid = rich.table.Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(rich.text.Text(str(cell)) for cell in row))
    lines = rich.console.Console(width=_UNWRAPPED_WIDTH).render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
