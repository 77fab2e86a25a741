"""Resolves a model's name to a directory, through the Hugging Face hub if it is not a path."""

import fnmatch
import logging
import os
import re
from collections.abc import Sequence

from etils import epath

from jaxmtp.errors import UserError
from jaxmtp.utils import files
from jaxmtp.utils.retries import Backoff

logger = logging.getLogger(__name__)

_REQUEST_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 60
_MAX_TIMEOUT_SECONDS = 86_400


def is_hub_name(name: str) -> bool:
    """Whether `name` is a hub id. A mistyped path such as runs/quickstrat is not: "runs" exists."""
    matches_pattern = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    return bool(matches_pattern) and not os.path.exists(name.split("/")[0])


def fetch_model_files(name: str | os.PathLike[str], patterns: Sequence[str]) -> epath.Path:
    """Returns the path itself, or a directory with the hub model's files that match `patterns`.

    A pattern matches in a subdirectory only if it names it. If the hub fails, the local hub cache
    is used. On a cache miss, transient errors are retried.
    """
    name = os.fspath(name)
    if not is_hub_name(name):
        return files.resolve_path(name)
    import huggingface_hub
    from huggingface_hub import constants

    # The client cannot connect if HF_HUB_ETAG_TIMEOUT exceeds what epoll accepts, about 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    backoff = Backoff(_RETRY_SECONDS)
    while True:
        try:
            # `snapshot_download` makes this request with no timeout, and never retries it.
            huggingface_hub.model_info(name, timeout=_REQUEST_TIMEOUT_SECONDS)
            return _get_snapshot(name, patterns, local_files_only=False)
        except Exception as error:  # The hub client propagates its HTTP library's errors.
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            if directory := _find_cached_snapshot(name, patterns):
                if not huggingface_hub.is_offline_mode():
                    logger.warning(f"Using the cached {name}, because the hub failed: {reason}")
                return directory
            message = f"{name} is not a local path, and the Hugging Face hub failed: {reason}"
            if not backoff.wait(error, message):
                raise UserError(message) from error


def _get_snapshot(name: str, patterns: Sequence[str], local_files_only: bool) -> epath.Path:
    import huggingface_hub

    # The client's "*" also matches "/". These exclude such matches, except in named directories.
    nested_patterns = [f"{p[:i]}*/{p[i:]}" for p in patterns for i in range(len(p)) if p[i] == "*"]
    directory = huggingface_hub.snapshot_download(
        name,
        allow_patterns=list(patterns),
        ignore_patterns=[
            pattern for pattern in nested_patterns if not fnmatch.filter(patterns, pattern)
        ],
        local_files_only=local_files_only,
    )
    return epath.Path(directory)


def _find_cached_snapshot(name: str, patterns: Sequence[str]) -> epath.Path | None:
    try:
        directory = _get_snapshot(name, patterns, local_files_only=True)
    except (OSError, ValueError):
        return None
    # Without a cached file listing, the client returns a snapshot regardless of its contents.
    return directory if any(any(directory.glob(pattern)) for pattern in patterns) else None
