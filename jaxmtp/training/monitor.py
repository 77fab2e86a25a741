"""Tracks finished steps: throughput, the metrics log, the progress bar and divergence."""

import contextlib
import datetime
import logging
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxmtp.config.schema import Config
from jaxmtp.errors import require
from jaxmtp.model.freezing import is_trunk_frozen
from jaxmtp.platforms import hardware
from jaxmtp.runs.metrics_log import MetricsRecord, MetricsWriter, Split
from jaxmtp.training.head_metrics import format_acceptance, format_head_loss
from jaxmtp.training.step import Metrics
from jaxmtp.utils.progress import Progress

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_SKIPS = 5


class StepMonitor:
    """Fetches each step's metrics after the next step is dispatched, so the device never idles."""

    def __init__(
        self,
        config: Config,
        metrics_writer: MetricsWriter,
        progress_bar: Progress,
        peak_tokens_per_s: float,
    ):
        self._config = config
        self._metrics_writer = metrics_writer
        self._progress_bar = progress_bar
        self._peak_tokens_per_s = peak_tokens_per_s
        self._pending: tuple[int, Metrics, float] | None = None
        self._is_trunk_frozen = is_trunk_frozen(config)
        self._latest_validation = next(reversed(metrics_writer.get_records("validation")), None)
        self._consecutive_skips = 0
        self._start_time = time.perf_counter()
        self._timed_steps = 0
        self._batch_wait_seconds = 0.0  # For the latest batch.
        self._data_wait_seconds = 0.0  # For the timed steps.

    def time_batches[T](self, batches: Iterator[T]) -> Iterator[T]:
        """Yields `batches`, and counts the time that the loop waits for each."""
        start = time.perf_counter()
        for batch in batches:
            self._batch_wait_seconds = time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def record_step(self, step: int, metrics: Metrics) -> None:
        self._process_pending()
        self._pending = step, metrics, self._batch_wait_seconds
        loss: Any = metrics["loss"]
        if loss.is_ready():  # Otherwise its time would be attributed to the previous step.
            self._process_pending()

    def record_validation(self, step: int, record: MetricsRecord) -> None:
        self.write_record("validation", step, record)
        self._latest_validation = record

    def write_record(self, split: Split, step: int, record: MetricsRecord) -> None:
        tokens_seen = step * self._config.tokens_per_step
        self._metrics_writer.write(split, step, record | {"tokens_seen": tokens_seen})

    @contextlib.contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Waits for the device, and excludes the enclosed code from the measured throughput."""
        self._process_pending()
        start = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - start

    def _format_loss(self, record: MetricsRecord) -> str:
        if not self._is_trunk_frozen:
            return f"loss {record['ntp_loss']:.3f}"
        text = f"head loss {format_head_loss(record)}"
        if self._latest_validation:
            text += f", acceptance {format_acceptance(self._latest_validation)}"
        return text

    def _process_pending(self) -> None:
        if not self._pending:
            return
        config = self._config
        step, metrics, wait_seconds = self._pending
        self._data_wait_seconds += wait_seconds
        self._pending = None
        record = {name: value.tolist() for name, value in jax.device_get(metrics).items()}
        self._timed_steps += 1
        seconds = (time.perf_counter() - self._start_time) / self._timed_steps
        record["tokens_per_s"] = config.tokens_per_step / seconds
        record["mfu"] = record["tokens_per_s"] / self._peak_tokens_per_s
        if step % config.log_every == 0 or step == config.steps or record["skipped"]:
            record["time"] = time.time()
            record["data_wait_s"] = self._data_wait_seconds / self._timed_steps
            record["peak_memory_bytes"] = hardware.get_peak_memory()
            self.write_record("train", step, record)
            self._data_wait_seconds = 0.0
            self._start_time = time.perf_counter()
            self._timed_steps = 0

        remaining_time = datetime.timedelta(seconds=round((config.steps - step) * seconds))
        self._progress_bar.update(
            step,
            f"{self._format_loss(record)}, {record['tokens_per_s']:,.0f} tokens/s, "
            f"MFU {record['mfu']:.0%}, {remaining_time} left",
        )
        self._consecutive_skips = self._consecutive_skips + 1 if record["skipped"] else 0
        if record["skipped"]:
            logger.warning(f"Step {step:,} was skipped: its loss or gradient is not finite.")
        require(
            self._consecutive_skips < min(MAX_CONSECUTIVE_SKIPS, config.steps),
            f"Training stopped at step {step:,}: the loss or gradient is not finite. Saved "
            "checkpoints are intact. Try a lower optimizer.learning_rate.",
        )
