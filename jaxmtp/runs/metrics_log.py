"""A run's metrics: JSON Lines files, and the same numbers for TensorBoard."""

import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

from etils import epath

from jaxmtp.errors import UserError
from jaxmtp.parallel import distributed
from jaxmtp.runs import tensorboard
from jaxmtp.runs.log_files import LogFile, LogFlusher
from jaxmtp.utils import files

type MetricsRecord = dict[str, Any]
type Split = Literal["train", "validation", "evaluation"]
type MetricsCallback = Callable[[Split, MetricsRecord], object]

FILES: dict[Split, str] = {
    "train": "metrics.jsonl",
    "validation": "validation.jsonl",
    "evaluation": "evaluation.jsonl",
}


def read_metrics(workdir: epath.Path, split: Split) -> list[MetricsRecord]:
    file = workdir / FILES[split]
    # The text after the last line break is empty, or a line that SIGKILL truncated.
    text = files.retry_io(lambda: file.read_text() if file.exists() else "")
    lines = text.split("\n")[:-1]
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        line_number = lines.index(error.doc) + 1
        raise UserError(f"{file}, line {line_number} is corrupt. Delete that line.") from error


class MetricsWriter:
    """Every host keeps the records in memory, and only the primary process writes them."""

    def __init__(
        self, workdir: epath.Path, resumed_step: int, callbacks: Sequence[MetricsCallback] = ()
    ):
        """Discards the records after `resumed_step`, since those steps will run again."""
        self._callbacks = callbacks
        self._log_files: dict[Split, LogFile] = {}
        for split, name in FILES.items():
            # A new run validates step 0 again.
            records = read_metrics(workdir, split) if resumed_step else []
            text = "".join(
                _format_line(record) for record in records if record["step"] <= resumed_step
            )
            self._log_files[split] = LogFile(workdir / name, text.encode())
        events_path = workdir / f"tensorboard/events.out.tfevents.{time.time():.6f}"
        self._events = LogFile(events_path, tensorboard.encode_header(resumed_step + 1))
        log_files = (
            [*self._log_files.values(), self._events] if distributed.is_primary_process() else []
        )
        self._flusher = LogFlusher(log_files, files.is_in_bucket(workdir))
        distributed.wait_at_barrier()  # Every host has read the files that the flush replaces.
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flusher.close()

    def flush(self) -> None:
        self._flusher.flush()

    def get_records(self, split: Split) -> list[MetricsRecord]:
        """Includes the records that could not be written."""
        return [json.loads(line) for line in self._log_files[split].contents.splitlines()]

    def write(self, split: Split, step: int, metrics: MetricsRecord) -> None:
        record = {"step": step, **metrics}
        line = _format_line(record)
        self._log_files[split].append(line.encode())
        if not distributed.is_primary_process():
            return
        self._events.append(tensorboard.encode_scalars(step, flatten_record(split, record)))
        self._flusher.flush_if_due()
        for callback in self._callbacks:
            callback(split, json.loads(line))


def flatten_record(split: Split, record: MetricsRecord) -> dict[str, float]:
    """One named scalar for each value, as in TensorBoard."""
    scalars = {}
    for name, value in record.items():
        if isinstance(value, list):
            for depth, number in enumerate(value, get_first_depth(record, value)):
                scalars[f"{split}_{name}/depth_{depth}"] = number
        elif name != "step":
            scalars[f"{split}/{name}"] = value
    return {name: value for name, value in scalars.items() if value is not None}


def get_first_depth(record: MetricsRecord, values: list[Any]) -> int:
    """A list as long as `depth_loss` includes the trunk. Others start at the first draft."""
    return int(len(values) != len(record.get("depth_loss", ())))


def _format_line(record: MetricsRecord) -> str:
    return json.dumps({name: _replace_non_finite(value) for name, value in record.items()}) + "\n"


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return value if value is None or math.isfinite(value) else None
