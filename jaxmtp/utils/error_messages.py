"""Converts exceptions to the messages that the command line prints."""

import re

from jaxmtp.errors import UserError
from jaxmtp.utils.retries import is_transient

# TensorStore, safetensors, tokenizers and XLA give the errno only as text, in their own types.
_STORAGE_FAILURE_PATTERN = (
    "No space left on device|Disk quota exceeded|File too large|Read-only file system"
)


def get_user_message(error: BaseException) -> str | None:
    """The message to print instead of a traceback, or None if `error` may be a bug."""
    if isinstance(error, UserError | OSError):
        return str(error)
    if is_transient(error) or re.search(_STORAGE_FAILURE_PATTERN, f"{error} {error.__cause__}"):
        return summarize_error(error)
    return None


def summarize_error(error: BaseException) -> str:
    """The message of a library's error or of its cause, without TensorStore's details."""
    cause = error.__cause__ or error
    summary, *_ = re.split(r" \[(?:source locations|tensorstore_spec)", str(cause))
    return summary.strip()[-400:] or type(cause).__name__
