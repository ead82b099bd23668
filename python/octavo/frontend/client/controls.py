"""The controls that an `AsyncLLM` has sent, and whose answers it waits for."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from octavo.core.messages import Answer, Control, Operation
from octavo.core.validation import InvalidValue


class Controls:
    """A future for each open `Control`. Any thread may settle one, for any event loop."""

    def __init__(self, send: Callable[[Control], None], check_engine: Callable[[], None]) -> None:
        self._send = send
        self._check_engine = check_engine
        self._ids = itertools.count()
        self._open: dict[int, Future[Answer]] = {}

    async def run(self, operation: Operation) -> bool:
        """Have every replica run an operation. Cancelling ends the wait, and not the operation."""
        control = Control(next(self._ids), operation)
        future = self._open[control.id] = Future()
        try:
            self._check_engine()  # Only now: a later failure will find this future.
            self._send(control)
            answer = await asyncio.wrap_future(future)
        finally:
            del self._open[control.id]
        if answer.error:
            raise (InvalidValue if answer.refused else RuntimeError)(answer.error)
        return answer.result

    def on_answer(self, answer: Answer) -> None:
        with suppress(KeyError, InvalidStateError):  # Its caller has stopped waiting.
            self._open[answer.control_id].set_result(answer)

    def fail_all(self, error: Exception) -> None:
        for future in list(self._open.values()):
            with suppress(InvalidStateError):
                future.set_exception(error)
