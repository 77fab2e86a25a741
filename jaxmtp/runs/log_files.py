"""Append-only log files whose failures never stop training."""

import logging
import os
import threading
import time
from collections.abc import Sequence

from etils import epath

from jaxmtp.utils import files
from jaxmtp.utils.retries import retry_call

logger = logging.getLogger(__name__)

_UPLOAD_INTERVAL_SECONDS = 60
_FLUSH_TIMEOUT_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 120


class LogFile:
    """Buffers its contents in memory, so that a failed write can be retried idempotently."""

    def __init__(self, path: epath.Path, contents: bytes):
        """The first write replaces the existing contents of `path`, and starts with `contents`."""
        self.path = path
        self.contents = bytearray(contents)
        self._written_length: int | None = None

    def append(self, data: bytes) -> None:
        self.contents += data

    def write_pending(self) -> None:
        length = len(self.contents)
        offset = self._written_length
        if length == offset:
            return
        if files.is_in_bucket(self.path):  # An object cannot be appended to.
            if offset is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(bytes(self.contents[:length]))
        elif offset is None or not self.path.exists() or os.path.getsize(self.path) < offset:
            files.replace_contents(self.path, bytes(self.contents[:length]))
        else:
            with open(self.path, "ab") as stream:
                stream.truncate(offset)  # A failed write may have left part of its bytes.
                stream.write(self.contents[offset:length])
        self._written_length = length


class LogFlusher:
    """Writes to a disk synchronously, and uploads to a bucket from a background thread."""

    def __init__(self, log_files: Sequence[LogFile], is_in_bucket: bool):
        self._log_files = log_files
        self._is_in_bucket = is_in_bucket
        self._upload_thread: threading.Thread | None = None
        self._last_upload_time = time.monotonic()
        self._failed_files: set[LogFile] = set()

    def flush_if_due(self) -> None:
        is_due = time.monotonic() - self._last_upload_time > _UPLOAD_INTERVAL_SECONDS
        if is_due or not self._is_in_bucket:
            self.flush(timeout=0)

    def flush(self, timeout: float = _FLUSH_TIMEOUT_SECONDS, retry_seconds: float = 0) -> None:
        """Waits at most `timeout` seconds each for the upload in progress and for the new one."""
        if not self._is_in_bucket:
            self._write_files(retry_seconds)
            return
        if self._upload_thread:
            self._upload_thread.join(timeout)
            if self._upload_thread.is_alive():
                return
        self._upload_thread = threading.Thread(
            target=self._write_files, args=[retry_seconds], daemon=True
        )
        self._last_upload_time = time.monotonic()
        self._upload_thread.start()
        self._upload_thread.join(timeout)

    def close(self) -> None:
        self.flush(_CLOSE_TIMEOUT_SECONDS, retry_seconds=_CLOSE_TIMEOUT_SECONDS / 4)
        for log_file in filter(self._failed_files.__contains__, self._log_files):
            logger.warning(f"{log_file.path} is incomplete, because its last write failed.")

    def _write_files(self, retry_seconds: float) -> None:
        for log_file in self._log_files:
            try:
                retry_call(log_file.write_pending, retry_seconds)
                self._failed_files.discard(log_file)
            except Exception as error:  # A bucket's client raises its own exception types.
                if log_file not in self._failed_files:
                    logger.warning(
                        f"{log_file.path} could not be written, and will be retried: {error}"
                    )
                self._failed_files.add(log_file)
