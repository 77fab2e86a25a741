"""results/: the outputs of `evaluate --save` and `diagnose --save`, for reports."""

import dataclasses
import functools
import logging
import re
import typing
from typing import Any, Literal

from etils import epath

from jaxmtp.errors import UserError
from jaxmtp.utils import files
from jaxmtp.utils.versioned import read_versioned

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_DIRECTORY = "results"

Kind = Literal["prompts", "data", "tasks", "diagnostics"]


@dataclasses.dataclass(frozen=True)
class Result:
    kind: Kind
    request: str  # The flags that determined it. Runs are compared only where these are equal.
    step: int  # Of the checkpoint.
    figures: dict[str, Any]
    version: int = FORMAT_VERSION

    def write(self, workdir: epath.Path, is_pinned: bool = False) -> None:
        """Merges with the stored result for the same checkpoint, which may have more metrics.

        A pinned result has a file for its step, and otherwise replaces that of an earlier step.
        """
        digest = files.compute_digest(self.request, *[self.step] * is_pinned)
        file = workdir / _DIRECTORY / f"{self.kind}-{digest[:12]}.json"
        previous = (file.exists() and _read_result(file)) or self
        metrics = previous.figures | self.figures if previous.step == self.step else self.figures
        files.write_json(file, dataclasses.asdict(self) | {"figures": metrics})


def read_results(workdir: epath.Path, step: int) -> list[Result]:
    """Returns the results for the checkpoint at `step`."""
    return [
        result
        for result in map(_read_result, _list_result_files(workdir))
        if result and result.step == step
    ]


def delete_results_after(workdir: epath.Path, step: int) -> None:
    """The later steps will run again, possibly to different parameters."""
    for file in _list_result_files(workdir):
        if (result := _read_result(file)) and result.step > step:
            files.retry_io(functools.partial(file.unlink, missing_ok=True))


def _list_result_files(workdir: epath.Path) -> list[epath.Path]:
    name_pattern = rf"({'|'.join(typing.get_args(Kind))})-[0-9a-f]{{12}}\.json"
    names = sorted(files.list_directory(workdir / _DIRECTORY))
    return [workdir / _DIRECTORY / name for name in names if re.fullmatch(name_pattern, name)]


def _read_result(file: epath.Path) -> Result | None:
    """A result can be recomputed, so a corrupt one must not stop a run or a report."""
    try:
        return read_versioned(file, Result, FORMAT_VERSION)
    except UserError as error:
        logger.warning(f"Skipping an unreadable result: {error}")
        return None
