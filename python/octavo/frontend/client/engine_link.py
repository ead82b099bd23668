"""How `AsyncLLM` reaches an engine, and the loop that the engine runs at the other end."""

import logging
from collections.abc import Callable
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import Protocol

from octavo.core.messages import Abort, Report, Request
from octavo.core.step import ExecutorFailed, Limits
from octavo.engine.engine import Engine

HEARTBEAT_SECONDS = 0.5
"""An idle engine reports this often, so that silence always means trouble."""

Inbox = SimpleQueue[Request | Abort | None]

_logger = logging.getLogger("octavo")


class Listener(Protocol):
    """Called on a thread of the link's."""

    def on_report(self, report: Report) -> None: ...

    def on_failure(self, reason: str) -> None:
        """The engine is gone for good."""


class EngineLink(Protocol):
    """One engine, or a router over several: nothing here says which."""

    def open(self, listener: Listener) -> Limits:
        """Wait until the model is loaded."""

    def send(self, message: Request | Abort) -> None:
        """Never blocks."""

    def close(self) -> None: ...


def run_engine(engine: Engine, inbox: Inbox, report: Callable[[Report], None]) -> None:
    """Step until `None` arrives or `ExecutorFailed` is raised, then close the engine."""
    with closing(engine):
        while _receive(engine, inbox):
            try:
                deltas = engine.step()
            except ExecutorFailed:
                raise
            except Exception as error:
                _logger.exception("a step failed")
                deltas = engine.fail_all(f"the engine raised {error!r}")
            report(Report(deltas, engine.stats()))


def _receive(engine: Engine, inbox: Inbox) -> bool:
    """Take in all messages, waiting a heartbeat for one if there is no work. False once closed."""
    try:
        message = inbox.get(block=not engine.busy, timeout=HEARTBEAT_SECONDS)
        while message is not None:
            engine.submit(message)
            message = inbox.get_nowait()
    except Empty:
        return True
    return False
