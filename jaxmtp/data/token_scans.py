"""Checks, hashes and counts a token file's ids in one pass, whose result is cached."""

import hashlib
import io
import os
import threading
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Int

from jaxmtp.config.schema import DataConfig
from jaxmtp.data import cache
from jaxmtp.data.token_formats import TokenFile
from jaxmtp.errors import UserError
from jaxmtp.utils import files

_BLOCK_TOKENS = 2**20
_FILE = "scan.npz"


class Scan(NamedTuple):
    digest: str  # Of the ids, regardless of the file's format and dtype.
    token_counts: Int[np.ndarray, " V"]  # In the training split.


def get_scan(
    file: TokenFile, train_count: int, vocab_size: int, data: DataConfig, cancel: threading.Event
) -> Scan:
    """Raises `UserError` if any id is outside the vocabulary.

    Args:
      file: It is scanned again only if it has been modified.
      train_count: The number of its leading tokens that are in the training split.
      vocab_size: The exclusive upper bound of the ids.
      data: Selects the cache directory.
      cancel: Aborts the scan once it is set.
    """
    status = os.stat(file.path)
    # Unlike mtime, ctime cannot be restored after a write.
    identity = os.path.realpath(file.path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    key = files.compute_digest(identity, file.layout.dtype.str, train_count, vocab_size)

    def build_scan(directory: epath.Path) -> Scan:
        scan = _scan_file(file, train_count, vocab_size, cancel)
        buffer = io.BytesIO()
        np.savez_compressed(buffer, digest=scan.digest, token_counts=scan.token_counts)
        files.retry_io(lambda: files.replace_contents(directory / _FILE, buffer.getvalue()))
        return scan

    return cache.get_or_build_entry(data, f"scan-{key}", _read_scan, build_scan)


def _read_scan(directory: epath.Path) -> Scan | None:
    if not (directory / _FILE).exists():
        return None
    contents = files.retry_io((directory / _FILE).read_bytes)
    try:
        with np.load(io.BytesIO(contents)) as arrays:
            return Scan(str(arrays["digest"]), arrays["token_counts"])
    except Exception as error:  # zipfile, zlib and NumPy each have their own errors.
        raise UserError(f"{_FILE} cannot be read: {error}") from error


def _scan_file(file: TokenFile, train_count: int, vocab_size: int, cancel: threading.Event) -> Scan:
    digest = hashlib.sha256()
    token_counts = np.zeros(vocab_size, np.int64)
    for start in range(0, len(file), _BLOCK_TOKENS):
        if cancel.is_set():
            raise InterruptedError
        ids = file.read(start, min(start + _BLOCK_TOKENS, len(file)))
        if int(ids.min()) < 0 or int(ids.max()) >= vocab_size:
            index = int(np.argmax((ids < 0) | (ids >= vocab_size)))
            raise UserError(
                f"{file.path}: token {start + index:,} has id {ids[index]}, but the tokenizer and "
                f"the model have ids from 0 to {vocab_size - 1}. Check that data.tokenizer is the "
                f"one that wrote the file, and that its dtype is {ids.dtype.name}."
            )
        ids = np.ascontiguousarray(ids, "<u2" if vocab_size <= 2**16 else "<u4")
        digest.update(ids.data)
        token_counts += np.bincount(ids[: max(0, train_count - start)], minlength=vocab_size)
    return Scan(digest.hexdigest(), token_counts)
