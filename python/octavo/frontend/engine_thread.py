"""An engine that runs on a thread of its own, and is spoken to in messages."""

import atexit
import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

from octavo.core.messages import Abort, Delta, Request
from octavo.engine.engine import Engine

_logger = logging.getLogger("octavo")


class EngineThread:
    """`deliver` is called on that thread with the deltas of each step."""

    def __init__(self, engine: Engine, deliver: Callable[[list[Delta]], None]) -> None:
        self._engine = engine
        self._deliver = deliver
        self._inbox: SimpleQueue[Request | Abort | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="octavo-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # The interpreter must not be torn down under a running step.

    def send(self, message: Request | Abort) -> None:
        self._inbox.put(message)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._inbox.put(None)
        self._thread.join()

    def _serve(self) -> None:
        engine = self._engine
        while self._receive():
            try:
                deltas = engine.step()
            except Exception as error:
                _logger.exception("a step failed")
                deltas = engine.fail_all(f"the engine raised {error!r}")
            if deltas:
                self._deliver(deltas)
        self._deliver(engine.fail_all("the engine was closed"))
        engine.close()

    def _receive(self) -> bool:
        """Take in all messages, waiting for one if there is no work. False once closed."""
        while not (self._inbox.empty() and self._engine.busy):
            message = self._inbox.get()
            if message is None:
                return False
            self._engine.submit(message)
        return True
