"""Tokenize a corpus into a token store, which data.train can name."""

import argparse

from jaxmtp.commands import common, hosts
from jaxmtp.config.schema import DataConfig
from jaxmtp.utils import files

SETTINGS = (
    "holdout",
    "max_tokens",
    "text_field",
    *common.RECORD_SETTINGS,
    *common.CHAT_SETTINGS,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        action="extend",
        help="files, directories, globs or URLs",
    )
    parser.add_argument(
        "--tokenizer", required=True, help="a hub name, a directory or a tokenizer.json"
    )
    parser.add_argument(
        "--out", required=True, help="a new or empty directory, or one to resume in"
    )
    parser.add_argument(
        "--validation", nargs="+", default=[], help="default: hold out part of the input"
    )
    parser.add_argument(
        "--shard", type=hosts.parse_shard, metavar="I/N", help="prepare only shard I of N, from 0"
    )
    for name in SETTINGS:
        default = getattr(DataConfig, name)
        parser.add_argument(
            f"--{name}",
            type=type(default),
            default=default,
            help=f"as data.{name} (default: %(default)r)",
        )


def run_command(arguments: argparse.Namespace) -> common.CommandResult:
    with common.use_flag_names(train="--input", cache="--out"):
        return _prepare_store(arguments)


def _prepare_store(arguments: argparse.Namespace) -> common.CommandResult:
    settings = {name: getattr(arguments, name) for name in SETTINGS}
    data = DataConfig(tuple(arguments.input), tuple(arguments.validation), **settings)
    from jaxmtp.data import prepare
    from jaxmtp.data.recipe import Recipe, find_corpus
    from jaxmtp.data.shard_names import get_shard_name
    from jaxmtp.data.tokenizer import Tokenizer

    directory = files.resolve_path(arguments.out)
    directory = directory / get_shard_name(*arguments.shard) if arguments.shard else directory
    recipe = Recipe(
        find_corpus(data),
        data,
        Tokenizer.load(arguments.tokenizer).configure_chat(
            data.chat_template, data.chat_template_kwargs
        ),
        arguments.shard or (0, 1),
    )
    manifest = prepare.prepare_store(recipe, directory).manifest
    result = {
        "out": str(directory),
        "documents": manifest.documents,
        "tokens": sum(manifest.tokens.values()),
        "validation_tokens": manifest.tokens["validation"],
        "prompt_tokens": manifest.prompt_tokens,
        "empty_documents": manifest.empty_documents,
        "duplicate_documents": manifest.duplicate_documents,
        "omissions": manifest.omissions,
        "cut_short": manifest.cut_short,
        "digest": manifest.digest,
    }
    return common.CommandResult(result, f"{directory}: {prepare.summarize_stores([manifest])}.")
