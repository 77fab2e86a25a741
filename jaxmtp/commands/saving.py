"""`--save`, which stores an evaluation result in the run's workdir."""

import argparse
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from jaxmtp.errors import require
from jaxmtp.runs.metadata import RunMetadata
from jaxmtp.runs.results import Kind, Result
from jaxmtp.utils import files

# Takes a result's kind, the names of the flags that determine it, and its metrics. Keywords give
# the resolved values of flags whose defaults depend on the model.
type SaveFn = Callable[..., None]


def add_save_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--save", action="store_true", help="save the result in the workdir, for `report`"
    )
    parser.set_defaults(get_default=parser.get_default)


def create_result_saver(arguments: argparse.Namespace) -> SaveFn:
    """Call it before loading the model, since a run that is training writes newer checkpoints."""
    if not arguments.save:
        return lambda *_, **__: None
    from jaxmtp.runs.checkpoints import get_latest_step, split_checkpoint_path

    workdir, named_step = split_checkpoint_path(files.resolve_path(arguments.model))
    require(
        RunMetadata.exists(workdir), f"--save needs a run's workdir, and {arguments.model} is not."
    )
    step = named_step or get_latest_step(workdir)

    def save(kind: Kind, names: Sequence[str], metrics: dict[str, Any], **resolved: int) -> None:
        argv = []
        for name, value in (
            {n: getattr(arguments, n) for n in (*names, "dtype")} | resolved
        ).items():
            if value != arguments.get_default(name):
                argv += [f"--{name}", *_format_flag_values(name, value)]
        Result(kind, shlex.join(argv), step, metrics).write(workdir, is_pinned=bool(named_step))

    return save


def digest_inputs(arguments: argparse.Namespace) -> str:
    paths_by_flag = {
        name: getattr(arguments, name, None) or [] for name in ("prompts", "data", "task_data")
    }
    return files.compute_digest(
        [_format_flag_values(name, paths) for name, paths in paths_by_flag.items()]
    )


def _format_flag_values(name: str, value: Any) -> list[str]:
    if name in ("prompts", "data"):
        return [_append_version(pattern) for pattern in value]
    if name == "task_data":
        return [
            f"{task}={_append_version(path)}" for task, path in (v.split("=", 1) for v in value)
        ]
    return [] if value is True else list(map(str, value if isinstance(value, list) else [value]))


def _append_version(pattern: str) -> str:
    """Returns a canonical path with a suffix that changes when one of its files does."""
    from jaxmtp.data.corpus import get_source_version
    from jaxmtp.data.sources import is_remote

    path = pattern if is_remote(pattern) else files.resolve_path(pattern)
    return f"{path}@{files.compute_digest(get_source_version(pattern))[:6]}"
