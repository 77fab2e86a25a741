"""Suppresses the tracebacks that Orbax's background work prints for an error that it also raises.

One failed save or restore abandons a task per array, and each prints a traceback.
"""

import functools
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

_ORBAX_DIRECTORY = f"{os.sep}orbax{os.sep}"
_TENSORSTORE_MARKERS = ("source locations='tensorstore/", "OCDBT", ".orbax-checkpoint-tmp")


@functools.cache
def suppress_duplicate_reports() -> None:
    """Lasts until exit, because an abandoned task reports when it is garbage-collected."""
    import orbax.checkpoint  # noqa: F401 (absl must create its logger, which has its own class.)

    logging.getLogger("absl").addFilter(_filter_absl_record)
    logging.getLogger("asyncio").addFilter(_filter_asyncio_record)
    sys.unraisablehook = functools.partial(_report_unraisable, sys.unraisablehook)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", module=r"orbax\.")


def _filter_absl_record(record: logging.LogRecord) -> bool:
    return not (_ORBAX_DIRECTORY in record.pathname and (record.exc_info or sys.exception()))


def _filter_asyncio_record(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not (_ORBAX_DIRECTORY in record.getMessage() or _is_from_orbax(error))


def _report_unraisable(previous_hook: Callable[[Any], object], event: Any) -> None:
    # TensorStore completes abandoned futures on an event loop that Orbax has closed.
    is_late_callback = event.object is None and str(event.exc_value) == "Event loop is closed"
    if not (is_late_callback or _is_from_orbax(event.exc_value)):
        previous_hook(event)


def _is_from_orbax(error: BaseException | None) -> bool:
    """A future of TensorStore's has no traceback, so its error's text identifies it."""
    report = "".join(traceback.format_exception(error))
    return any(marker in report for marker in (_ORBAX_DIRECTORY, *_TENSORSTORE_MARKERS))
