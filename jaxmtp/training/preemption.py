"""Converts SIGTERM and SIGINT into a clean stop, at the same step on every host."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxmtp.errors import Stopped
from jaxmtp.parallel import distributed, sharding

_stop_requested = threading.Event()
_SETUP_STOP_MESSAGE = "Stopped with no unsaved step. The same command resumes."


class _Interrupt(BaseException):
    """Raised at any point in the main thread, so no `except Exception` may catch it."""


@contextlib.contextmanager
def handle_setup_termination() -> Iterator[None]:
    """Makes SIGTERM raise `Stopped`: in the handler on one host, else at the next stop check."""

    def handle_signal(*_: object) -> None:
        is_repeated = _stop_requested.is_set()
        _stop_requested.set()
        if not is_repeated and not jax.distributed.is_initialized():
            raise _Interrupt

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield
    except _Interrupt:
        raise Stopped(_SETUP_STOP_MESSAGE) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
        _stop_requested.clear()


def raise_if_stop_requested() -> None:
    """Every host must call it, and all raise `Stopped` if any has received SIGTERM."""
    if not distributed.all_reduce_and(not _stop_requested.is_set()):
        raise Stopped(_SETUP_STOP_MESSAGE)


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yields a per-step function that returns whether any host has received SIGTERM or SIGINT.

    A second SIGINT goes to the previous handler. A second SIGTERM is ignored: schedulers repeat it.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main_thread
    }

    def request_stop(*_: object) -> None:
        _stop_requested.set()
        signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])

    for signal_number in previous_handlers:
        signal.signal(signal_number, request_stop)
    try:
        yield (
            _stop_requested.is_set
            if jax.process_count() == 1
            else _make_global_stop_check(_stop_requested)
        )
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)


def _make_global_stop_check(requested: threading.Event) -> Callable[[], bool]:
    """All hosts must stop at the same step. Each call reads the previous reduction, so no device
    idles.
    """
    mesh = sharding.get_current_mesh()
    flag_sharding = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    reduce_any = jax.jit(lambda flags: flags.any(), out_shardings=jax.P())
    pending_flags = [np.False_]

    def is_stop_requested() -> bool:
        flag = np.array([requested.is_set()])
        pending_flags.append(
            reduce_any(jax.make_array_from_callback((mesh.size,), flag_sharding, lambda _: flag))
        )
        return bool(pending_flags.pop(0))

    return is_stop_requested
