"""Ensures that only one trainer writes to a workdir."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator

import filelock
from etils import epath

from jaxmtp.errors import UserError, require
from jaxmtp.parallel import distributed
from jaxmtp.utils import files

LEASE_SECONDS = 15.0


@contextlib.contextmanager
def lock_workdir(workdir: epath.Path) -> Iterator[None]:
    """A file lock or a lease expires when its process dies, so it cannot block a resume."""
    error_message = f"Another trainer is running in {workdir}."
    with contextlib.ExitStack() as exit_stack:
        try:
            if distributed.is_primary_process() and files.is_in_bucket(workdir):
                exit_stack.enter_context(hold_lease(workdir / ".lease", error_message))
            elif distributed.is_primary_process():
                exit_stack.enter_context(
                    filelock.FileLock(workdir / ".lock").acquire(blocking=False)
                )
        except filelock.Timeout as error:
            raise UserError(error_message) from error
        yield


@contextlib.contextmanager
def hold_lease(file: epath.Path, error_message: str) -> Iterator[None]:
    """A bucket has no locks, so the holder rewrites `file` periodically, and others poll it for
    changes.
    """

    def read_token() -> str | None:
        return file.read_text() if file.exists() else None

    def write_token() -> None:
        file.write_text(secrets.token_hex())

    if (token := files.retry_io(read_token)) is not None:
        time.sleep(2 * LEASE_SECONDS)
        require(files.retry_io(read_token) in (None, token), error_message)
    released = threading.Event()

    def renew_lease() -> None:
        interval = LEASE_SECONDS
        while not released.wait(interval):
            try:
                write_token()
                interval = LEASE_SECONDS
            except Exception:  # A bucket's client has its own errors.
                interval = LEASE_SECONDS / 5

    files.retry_io(write_token)
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        released.set()
        renewal_thread.join(LEASE_SECONDS)
        with contextlib.suppress(Exception):  # A lease that is not deleted expires.
            file.unlink(missing_ok=True)
