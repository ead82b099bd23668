"""The loop that runs an engine for `AsyncLLM`, on a thread or in a process of its own."""

import logging
from collections.abc import Callable
from contextlib import closing
from queue import Empty, SimpleQueue

from octavo.core.messages import Answer, Control, Delta, EngineInput, Report
from octavo.core.step import ExecutorFailed
from octavo.core.system.progress import reporting_progress
from octavo.core.validation import InvalidValue
from octavo.engine.joint import AnyEngine

IDLE_REPORT_SECONDS = 0.5
"""An idle engine reports this often, so that a lack of reports always means trouble."""

Inbox = SimpleQueue[EngineInput | None]

_logger = logging.getLogger("octavo")


def run_engine(engine: AnyEngine, inbox: Inbox, report: Callable[[Report], None]) -> None:
    """Step until `None` arrives or `ExecutorFailed` is raised, then close the engine."""
    with closing(engine):
        while _receive(engine, inbox, report):
            with reporting_progress(lambda: report(Report([], engine.stats()))):
                deltas = _advance(engine, engine.step)
            report(Report(deltas, engine.stats()))


def _receive(engine: AnyEngine, inbox: Inbox, report: Callable[[Report], None]) -> bool:
    """Take in all messages, waiting a little for one if there is no work. False once closed."""
    try:
        message = inbox.get(block=not engine.busy, timeout=IDLE_REPORT_SECONDS)
        while message is not None:
            if isinstance(message, Control):
                # Finished tokens go out first, so that they need not wait for a long operation.
                report(Report(_advance(engine, engine.drain), engine.stats(), in_control=True))
                report(_answer(engine, message))
            else:
                engine.submit(message)
            message = inbox.get_nowait()
    except Empty:
        return True
    return False


def _advance(engine: AnyEngine, advance: Callable[[], list[Delta]]) -> list[Delta]:
    try:
        return advance()
    except ExecutorFailed:
        raise
    except Exception as error:
        _logger.exception("a step failed")
        return engine.fail_all(f"the engine raised {error!r}")


def _answer(engine: AnyEngine, control: Control) -> Report:
    deltas: list[Delta]
    try:
        deltas, answer = [], Answer(control.id, engine.control(control.operation))
    except ExecutorFailed:
        raise
    except InvalidValue as error:
        deltas, answer = [], Answer(control.id, error=str(error), refused=True)
    except Exception as error:  # As in a step, it may have left the scheduler half changed.
        _logger.exception("%r failed", control.operation)
        cause = f"the engine raised {error!r}"
        deltas, answer = engine.fail_all(cause), Answer(control.id, error=cause)
    return Report(deltas, engine.stats(), answer=answer)
