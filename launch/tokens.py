"""Checks that the token stores are complete, so that no accelerator idles during tokenization."""

import shlex

from jaxmtp.commands.prepare import SETTINGS
from jaxmtp.config.schema import DataConfig
from jaxmtp.data.shard_names import find_missing_shards
from jaxmtp.data.source_names import get_pattern
from jaxmtp.errors import UserError, require
from launch import shell


def check_data_config(data: DataConfig) -> None:
    require(data.train, "data.train must name a token store in a gs:// directory.")
    require(
        not data.own_tokens,
        "data.own_tokens needs text, but a launched job reads only token stores.",
    )
    for field, entry in _list_entries(data):
        require(entry.startswith("gs://"), _format_invalid_store_error(data, field, entry))


def check_stores_complete(data: DataConfig) -> None:
    for field, entry in _list_entries(data):
        directory = entry.rstrip("/")
        manifests = _list_manifests(directory)
        if "tokens.json" in manifests:
            continue
        names = (path.removesuffix("/tokens.json") for path in manifests)
        shard_count, missing_indices = find_missing_shards(directory, names)
        require(shard_count, _format_invalid_store_error(data, field, entry))
        if missing_indices:
            raise UserError(
                f"{directory} is missing {len(missing_indices)} of its {shard_count} shards: "
                f"{', '.join(map(str, missing_indices))}. Prepare each with the same flags, as in\n"
                f"  {_format_prepare_command(data, 'CORPUS', directory)} "
                f"--shard={missing_indices[0]}/{shard_count}"
            )


def _list_entries(data: DataConfig) -> list[tuple[str, str]]:
    fields = ("train", "validation")
    return [(field, get_pattern(entry)) for field in fields for entry in getattr(data, field)]


def _list_manifests(directory: str) -> list[str]:
    """Returns the relative paths of a store's or its shards' tokens.json, which is written last."""
    for pattern in ("tokens.json", "shard-*/tokens.json"):
        try:
            listing = shell.run_command(["gcloud", "storage", "ls", f"{directory}/{pattern}"])
        except shell.CommandError as error:
            if "matched no objects" not in str(error):
                raise
        else:
            return [line.removeprefix(f"{directory}/") for line in listing.splitlines()]
    return []


def _format_invalid_store_error(data: DataConfig, field: str, entry: str) -> str:
    example_store = "gs://BUCKET/tokens"
    return (
        f"{entry} in data.{field} is not a complete token store in a gs:// directory. "
        f"On any CPU machine, run\n  {_format_prepare_command(data, entry, example_store)}\n"
        f"and launch with --config.data.{field}={example_store}. "
        "If preparation was interrupted, rerun that command to resume it."
    )


def _format_prepare_command(data: DataConfig, corpus: str, output_directory: str) -> str:
    flags = {"input": corpus, "tokenizer": data.tokenizer, "out": output_directory}
    flags |= {
        name: getattr(data, name)
        for name in SETTINGS
        if getattr(data, name) != getattr(DataConfig, name)
    }
    return shlex.join(
        ["jaxmtp", "prepare", *(f"--{name}={value}" for name, value in flags.items())]
    )
