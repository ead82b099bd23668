"""The loop that runs an engine for `AsyncLLM`, on a thread or in a process of its own."""

import logging
from collections.abc import Callable
from contextlib import closing
from queue import Empty, SimpleQueue

from octavo.core.messages import Abort, Report, Request
from octavo.core.step import ExecutorFailed
from octavo.engine.engine import Engine

IDLE_REPORT_SECONDS = 0.5
"""An idle engine reports this often, so that silence always means trouble."""

Inbox = SimpleQueue[Request | Abort | None]

_logger = logging.getLogger("octavo")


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
    """Take in all messages, waiting a little for one if there is no work. False once closed."""
    try:
        message = inbox.get(block=not engine.busy, timeout=IDLE_REPORT_SECONDS)
        while message is not None:
            engine.submit(message)
            message = inbox.get_nowait()
    except Empty:
        return True
    return False
