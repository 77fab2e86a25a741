"""Train a grid of settings and seeds, and measure each run. Running it again resumes."""

import argparse
import os
import shlex
import signal
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from jaxmtp.commands import common, diagnose, evaluate, saving
from jaxmtp.errors import UserError, require
from jaxmtp.experiments import grid
from jaxmtp.utils import files


class _EvaluationCommand(NamedTuple):
    argv: list[str]  # The subcommand and its flags.
    flags: argparse.Namespace
    inputs_digest: str  # A digest of its input files.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_argument(parser)
    parser.add_argument(
        "--out", required=True, help="the output directory, with a workdir ARM/seed-N per run"
    )
    append_options: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument(
        "--vary",
        nargs="+",
        metavar=("SETTING", "VALUE"),
        help="an axis of the grid, as in --vary objective.name mtp soft_mtp",
        **append_options,
    )
    parser.add_argument(
        "--arm",
        nargs="+",
        metavar=("NAME", "SETTING=VALUE"),
        help="a named group of overrides, as in --arm tv objective.name=kl_mtp "
        "objective.divergence=tv. In any value, {seed} is the run's seed",
        **append_options,
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    for subcommand in ("evaluate", "diagnose"):
        parser.add_argument(
            f"--{subcommand}",
            metavar="FLAGS",
            help=f"then run `jaxmtp {subcommand} FLAGS --save` on each, as in '--data=a.txt'",
            **append_options,
        )
    parser.add_argument("--jobs", type=int, default=1, help="concurrent CPU runs (default: 1)")


def run_command(arguments: argparse.Namespace) -> common.CommandResult:
    core_count = os.cpu_count() or 1
    require(
        1 <= arguments.jobs <= core_count, f"--jobs must be from 1 to the {core_count} cores here."
    )
    for name, *values in arguments.vary:
        require(values, f"--vary {name} needs values, as in --vary objective.weight 0.5 1.")
    trials = grid.create_trials(
        arguments.config,
        arguments.settings,
        [(name, _parse_arm_settings(name, argv)) for name, *argv in arguments.arm],
        [(name, values) for name, *values in arguments.vary],
        arguments.seeds,
    )
    evaluations = [_parse_evaluation_command(evaluate, flags) for flags in arguments.evaluate]
    for evaluation in evaluations:
        evaluate.load_suite(evaluation.flags)
    diagnoses = [_parse_evaluation_command(diagnose, flags) for flags in arguments.diagnose]

    def list_measurements(trial: grid.Trial) -> list[tuple[list[str], str]]:
        model = trial.config.trained_model
        drafter_flags = [f"--drafter={model.custom_drafter}"] * bool(model.custom_drafter)
        has_heads = model.mtp.depth and not model.custom_drafter
        # A later flag overrides an earlier one, so an empty --prompts removes the prompts.
        commands = [
            (m.argv + ["--prompts"] * (not model.draft_depth) + drafter_flags, m)
            for m in evaluations
            if model.draft_depth or m.flags.data or m.flags.tasks
        ]
        commands += [(m.argv + ["--no_gradients"] * (not has_heads), m) for m in diagnoses]
        return [(argv, m.inputs_digest) for argv, m in commands]

    from jaxmtp.experiments.sweep import run_sweep

    output_directory = files.resolve_path(arguments.out)
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        statuses = run_sweep(trials, output_directory, list_measurements, arguments.jobs)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    runs = [
        {
            "arm": t.arm,
            "seed": t.config.seed,
            "workdir": str(output_directory / t.directory),
            "failure": s.failure,
        }
        for t, s in zip(trials, statuses, strict=True)
    ]
    rows = ([t.directory, s.failure or "done"] for t, s in zip(trials, statuses, strict=True))
    failure_count = sum(bool(status.failure) for status in statuses)
    summary = f"{failure_count} of {len(runs)} runs failed. " * bool(failure_count)
    summary += f"To compare them: jaxmtp report {shlex.quote(arguments.out)}"
    return common.CommandResult(
        {"runs": runs}, common.format_table(rows), summary, status=int(bool(failure_count))
    )


def _parse_arm_settings(arm: str, argv: Sequence[str]) -> grid.Flags:
    require("=" not in arm, f"--arm {arm}: give the arm's name first, then its settings.")
    for argument in argv:
        require("=" in argument, f"--arm {arm}: {argument} must be SETTING=VALUE.")
    return dict(argument.split("=", 1) for argument in argv)


def _parse_evaluation_command(command: ModuleType, flags: str) -> _EvaluationCommand:
    """Parses the flags now, so that an error is raised before training."""
    subcommand = command.__name__.rpartition(".")[2]
    try:
        argv = shlex.split(flags)
    except ValueError as error:
        raise UserError(f"--{subcommand}: {error}.") from error
    parser = argparse.ArgumentParser(f"jaxmtp sweep --{subcommand}", allow_abbrev=False)
    command.add_arguments(parser)
    parsed = parser.parse_args([*argv, "--model=RUN"])
    command.check_arguments(parsed)
    return _EvaluationCommand([subcommand, *argv], parsed, saving.digest_inputs(parsed))
