"""Write a model as a Hugging Face directory, or its block drafter for a server."""

import argparse
import typing

from etils import epath

from jaxmtp.commands import common
from jaxmtp.config.schema import ExportFormat
from jaxmtp.errors import require
from jaxmtp.utils import files

if typing.TYPE_CHECKING:
    from jaxmtp.loading import StoredModel

_DRAFTING_ENGINES = {
    "transformers": "This format is for transformers. For vLLM or llama.cpp, use --format=vllm.",
    "vllm": "transformers and llama.cpp load only the trunk.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=common.MODEL_HELP)
    common.add_drafter_argument(parser)
    parser.add_argument("--out", required=True, help="a new or empty directory")
    parser.add_argument("--format", choices=typing.get_args(ExportFormat), default="transformers")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="default: that of the stored trunk, or bfloat16 with --format=dspark",
    )
    parser.add_argument("--trunk_only", action="store_true", help="omit the heads or the drafter")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier export in --out"
    )


def run_command(arguments: argparse.Namespace) -> common.CommandResult:
    import jax

    from jaxmtp import loading
    from jaxmtp.hf.export import check_export, export_pieces
    from jaxmtp.model.freezing import get_trunk_parts

    stored = loading.open_model(arguments.model, arguments.drafter)
    out = files.resolve_path(arguments.out)
    options = {name: getattr(arguments, name) for name in ("format", "trunk_only", "overwrite")}
    require(
        out.resolve() != stored.directory.resolve(), "--out must not be the model's own directory."
    )
    require(
        not arguments.drafter or out.resolve() != files.resolve_path(arguments.drafter).resolve(),
        "--out must not be the drafter's own directory.",
    )
    check_export(stored.config, out, **options)
    if arguments.format == "dspark":
        return _export_drafter(stored, out, arguments.dtype)
    dtype = arguments.dtype or stored.get_dtype(get_trunk_parts(stored.config))
    model = jax.tree.map(lambda target: target.update(dtype=dtype), stored.describe("float32"))
    export_pieces(model, stored.iterate_params, out, dtype=dtype, **options)
    head_count = 0 if arguments.trunk_only else stored.config.mtp.depth
    engines = f" {_DRAFTING_ENGINES[arguments.format]}" if head_count else ""
    text = f"{out}: the trunk and {head_count} heads. Its README.md says how to load them.{engines}"
    return common.CommandResult(
        {"out": str(out), "format": arguments.format, "heads": head_count}, text
    )


def _export_drafter(
    stored: "StoredModel", out: epath.Path, dtype: str | None
) -> common.CommandResult:
    from jaxmtp.hf.drafter_export import write_drafter
    from jaxmtp.model.parameters import DRAFTER

    model = stored.describe("float32")
    [(_, _, params)] = stored.iterate_params({DRAFTER: model.params[DRAFTER]})
    with stored.open_slices() as read_slice:
        write_drafter(model.replace(params={DRAFTER: params}), out, dtype, read_slice)
    text = f"{out}: the block drafter. Its README.md has each server's command."
    return common.CommandResult({"out": str(out), "format": "dspark", "heads": 0}, text)
