"""An engine on a thread of this process, where Python callbacks can reach its sampler."""

import atexit
import logging
import threading

from octavo.core.messages import EngineInput
from octavo.core.options import EngineOptions
from octavo.core.step import ExecutorFailed, Limits
from octavo.engine.joint import AnyEngine
from octavo.frontend.client.base import Listener
from octavo.frontend.client.engine_loop import Inbox, run_engine
from octavo.frontend.client.launch import start_engine
from octavo.frontend.grammars.compiler import GrammarCompiler

_logger = logging.getLogger("octavo")


class EngineThread:
    """An `EngineClient` whose engine runs on a thread, and is loaded by `open`."""

    def __init__(self, options: EngineOptions, grammars: GrammarCompiler) -> None:
        self._options = options
        self._grammars = grammars
        self._inbox = Inbox()

    def open(self, listener: Listener) -> Limits:
        engine = start_engine(self._options, self._grammars)
        self._thread = threading.Thread(
            target=self._run, args=(engine, listener), name="octavo-engine", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)  # The interpreter must not be torn down under a running step.
        return engine.limits

    def send(self, message: EngineInput) -> None:
        self._inbox.put(message)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._inbox.put(None)
        self._thread.join()

    def _run(self, engine: AnyEngine, listener: Listener) -> None:
        try:
            run_engine(engine, self._inbox, listener.on_report)
        except ExecutorFailed as error:
            listener.on_failure(str(error))
        except BaseException as error:  # Even a callback's sys.exit must leave no request waiting.
            _logger.exception("the engine failed")
            listener.on_failure(f"the engine raised {error!r}")
