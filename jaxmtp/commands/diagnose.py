"""Split the MTP gradient into g_KL and g_res, and measure the readout and the teacher."""

import argparse
import math
from pathlib import Path

from jaxmtp.commands import common, saving, tables
from jaxmtp.errors import require

_OPTIONS = ("batches", "batch_size", "seq_len", "step", "top_n", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    saving.add_save_argument(parser)
    parser.add_argument("--data", required=True, nargs="+", help="files, globs or token stores")
    common.add_record_arguments(parser)
    parser.add_argument("--batches", type=int, default=256, help="default: 256")
    parser.add_argument("--batch_size", type=int, default=4, help="default: 4")
    parser.add_argument("--seq_len", type=int, help="default: the context length, up to 2,048")
    parser.add_argument(
        "--step",
        type=float,
        default=0.01,
        help="the probe's step size, relative to the hidden state's norm (default: 0.01)",
    )
    parser.add_argument(
        "--top_n",
        type=int,
        nargs="+",
        default=[],
        help="default: powers of ten, and 8%% of the vocabulary",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--no_gradients",
        action="store_true",
        help="only the rank and coverage, which need no heads",
    )
    parser.add_argument("--plot", type=Path, help="write the plots to this .png, .svg or .pdf file")


def check_arguments(arguments: argparse.Namespace) -> None:
    require(
        arguments.batches >= 2, "--batches must be at least 2, to estimate the gradient variance."
    )
    require(0 < arguments.step < math.inf, "--step must be above 0.")
    if plot := arguments.plot:
        require(plot.suffix in (".png", ".svg", ".pdf"), "--plot must end in .png, .svg or .pdf.")
        require(plot.parent.is_dir(), f"--plot: there is no directory {plot.parent}.")
    from jaxmtp.data.corpus import open_token_stores
    from jaxmtp.data.sources import find_files

    find_files([source for source in arguments.data if not open_token_stores(source)], "--data")


def run_command(arguments: argparse.Namespace) -> common.CommandResult:
    check_arguments(arguments)
    save = saving.create_result_saver(arguments)
    with common.use_flag_names(train="--data", text_field="--field", cache="$JAXMTP_CACHE"):
        model = common.load_model(arguments)
        from jaxmtp.diagnostics.analysis import diagnose

        result = diagnose(
            model,
            arguments.data,
            gradients=not arguments.no_gradients,
            **{name: getattr(arguments, name) for name in _OPTIONS}
            | common.get_record_settings(arguments),
        )
    sizes = {name: result[name] for name in ("batches", "seq_len")}
    save(
        "diagnostics",
        ("data", "field", *_OPTIONS, *common.RECORD_SETTINGS, *common.CHAT_SETTINGS),
        result,
        **sizes,
    )
    if arguments.plot:
        from jaxmtp.experiments.plots import plot_diagnostics

        plot_diagnostics({arguments.model: result}).savefig(arguments.plot, dpi=150)
    return common.CommandResult(result, tables.format_diagnostics(result))
