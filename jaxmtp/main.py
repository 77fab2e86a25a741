"""The command line: `python -m jaxmtp.main` and `jaxmtp`. The default subcommand is `train`."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from jaxmtp.commands import (
    diagnose,
    evaluate,
    export,
    generate,
    plan,
    prepare,
    presets,
    regenerate,
    report,
    sweep,
    train,
)
from jaxmtp.errors import Stopped
from jaxmtp.utils import progress
from jaxmtp.utils.error_messages import get_user_message

COMMANDS = {
    "train": train,
    "presets": presets,
    "plan": plan,
    "prepare": prepare,
    "generate": generate,
    "regenerate": regenerate,
    "evaluate": evaluate,
    "diagnose": diagnose,
    "export": export,
    "sweep": sweep,
    "report": report,
}
_OVERRIDE_PREFIX = "--config."


def main(argv: Sequence[str] | None = None) -> int:
    progress.configure_logging()
    try:
        return _run_command(sys.argv[1:] if argv is None else argv)
    except Stopped as stop:
        progress.print_to_stderr(f"jaxmtp: {stop}")
        return Stopped.STATUS
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := get_user_message(error)) is None:
            raise
        progress.print_to_stderr(f"jaxmtp: {message}")
        return 1
    finally:
        _discard_unwritable_output()


def _run_command(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    result = COMMANDS[arguments.subcommand].run_command(arguments)
    if result is None:  # Another host prints it.
        return 0
    print(json.dumps(result.data) if arguments.json else result.text, flush=True)
    if result.stderr_message:
        progress.print_to_stderr(result.stderr_message)
    return result.status


def _discard_unwritable_output() -> None:
    """Otherwise Python's flush at exit would fail again, and change the exit status to 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):  # A closed descriptor gives None.
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "jaxmtp", description="Multi-token prediction in JAX. The default subcommand is train."
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, command in COMMANDS.items():
        summary = command.__doc__
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
        subparser.set_defaults(settings={})
        if subparser.get_default("takes_settings"):
            # The config validates their names, and suggests corrections.
            for flag in {
                argument.split("=")[0] for argument in argv if argument.startswith(_OVERRIDE_PREFIX)
            }:
                subparser.add_argument(flag, action=_OverrideAction, help=argparse.SUPPRESS)
    if not argv:
        argv = ["--help"]
    elif argv[0].startswith("-") and argv[0] not in ("-h", "--help"):
        argv = ["train", *argv]
    return parser.parse_args(argv)


class _OverrideAction(argparse.Action):
    def __call__(
        self, _: object, namespace: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        namespace.settings[str(flag).removeprefix(_OVERRIDE_PREFIX)] = value


if __name__ == "__main__":
    sys.exit(main())
