"""Signs of progress from within a long step, so that it is not taken for a stalled one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from octavo.core.system.channel import HEARTBEAT_SECONDS

_listener: ContextVar[Callable[[], None]] = ContextVar("listener", default=lambda: None)


def note_progress() -> None:
    """Say that a bounded piece of work is done, such as one block of a vision tower."""
    _listener.get()()


@contextmanager
def reporting_progress(report: Callable[[], None]) -> Iterator[None]:
    """Have this thread's progress call `report`, but no more often than a heartbeat."""
    last = time.monotonic()

    def listen() -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= HEARTBEAT_SECONDS:
            last = now
            report()

    token = _listener.set(listen)
    try:
        yield
    finally:
        _listener.reset(token)
