"""Paths, locks and small files, on a local disk or in a bucket."""

import contextlib
import hashlib
import importlib.util
import json
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import filelock
from etils import epath

from jaxmtp.errors import UserError, require
from jaxmtp.utils.retries import retry_call

RETRY_SECONDS = 60


def retry_io[T](operation: Callable[[], T]) -> T:
    """Repeats an idempotent `operation` after a transient error, such as a bucket's 429 or 503."""
    return retry_call(operation, RETRY_SECONDS)


def is_supported_path(path: str) -> bool:
    """Whether `path` is local or in a gs:// bucket."""
    return "://" not in path or path.startswith(("file://", "gs://"))


def is_in_bucket(path: epath.Path) -> bool:
    return "://" in str(path)


def resolve_path(path: str | os.PathLike[str]) -> epath.Path:
    path = os.fspath(path).removeprefix("file://")
    require(is_supported_path(path), f"{path} must be a local path or one in a gs:// bucket.")
    if path.startswith("gs://"):
        import fsspec

        has_client = importlib.util.find_spec("gcsfs")
        require(has_client, f"{path} needs the gcs extra: pip install gcsfs")
        # Other hosts, and TensorStore, write to directories, so cached listings would be stale.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(path if "://" in path else os.path.abspath(os.path.expanduser(path)))


def get_cache_directory() -> epath.Path:
    """The directory of derived data: token stores, autotuning results and compiled programs."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxmtp")
    return resolve_path(os.environ.get("JAXMTP_CACHE") or default)


def compute_digest(*parts: object) -> str:
    """A stable hash of `parts`, for use as a cache key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextlib.contextmanager
def lock_directory(directory: epath.Path) -> Iterator[None]:
    """Serializes the processes that populate `directory`.

    If neither the cache nor the temporary directory is writable, nothing is locked.
    """
    name = compute_digest(str(directory))
    with contextlib.ExitStack() as stack:
        for get_path in (
            lambda: get_cache_directory() / "locks" / name,
            lambda: epath.Path(tempfile.gettempdir(), f"jaxmtp-{name}"),
        ):
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(get_path()))
                break
        yield


def check_writable(directory: epath.Path) -> None:
    """Creates a local `directory`, and raises `OSError` if it is read-only or full."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as probe:
        probe.write(bytes(2**16))


def list_directory(directory: epath.Path) -> list[str]:
    """The names in `directory`, without hidden files. Empty if it does not exist."""
    names = retry_io(
        lambda: [path.name for path in directory.iterdir()] if directory.exists() else []
    )
    return [name for name in names if not name.startswith(".")]


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(retry_io(path.read_bytes))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def write_json(path: epath.Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def write_atomically(path: epath.Path, text: str) -> None:
    """Writes through a temporary file, so that `path` never has partial contents."""
    retry_io(lambda: replace_contents(path, text.encode()))


def replace_contents(path: epath.Path, contents: bytes) -> None:
    """One attempt at an atomic write. A failure leaves no temporary file."""
    # Processes on different hosts can have the same pid.
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary_path.write_bytes(contents)
        temporary_path.replace(path)
    except BaseException as error:
        with contextlib.suppress(Exception):  # It must not mask `error`.
            temporary_path.unlink()
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
