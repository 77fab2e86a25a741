"""The cache of token stores and trained tokenizers. A corrupt entry is built again."""

import functools
import logging
import tempfile
from collections.abc import Callable

from etils import epath

from jaxmtp.config.schema import DataConfig
from jaxmtp.errors import UserError
from jaxmtp.utils import files

logger = logging.getLogger(__name__)


def get_or_build_entry[T](
    data: DataConfig,
    name: str,
    read: Callable[[epath.Path], T | None],
    build: Callable[[epath.Path], T],
) -> T:
    """Returns the entry `name`.

    Args:
      data: Selects the cache directory.
      name: The entry's directory in the cache.
      read: Returns the entry, or None if it is absent or unfinished. Raises if it is corrupt.
      build: Creates or finishes the entry.
    """
    directory = _get_directory(data) / name
    with files.lock_directory(directory / "entry"):
        try:
            if (entry := read(directory)) is not None:
                return entry
            is_corrupt = False
        except (UserError, FileNotFoundError) as error:
            logger.warning(f"Rebuilding the corrupt cache entry {directory}: {error}")
            is_corrupt = True
        directory = get_writable_directory(data) / name
        if is_corrupt:
            directory.rmtree(missing_ok=True)
        return build(directory)


def get_writable_directory(data: DataConfig) -> epath.Path:
    """Returns the cache directory, or a temporary directory if the cache is read-only or full."""
    directory = _get_directory(data)
    if files.is_in_bucket(directory):
        return directory
    try:
        files.check_writable(directory)
    except OSError as error:
        logger.warning(f"{directory} is not writable, so nothing is cached: {error.strerror}.")
        return epath.Path(_create_temporary_directory().name)
    return directory


def _get_directory(data: DataConfig) -> epath.Path:
    return files.resolve_path(data.cache) if data.cache else files.get_cache_directory() / "tokens"


@functools.cache
def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="jaxmtp-")
