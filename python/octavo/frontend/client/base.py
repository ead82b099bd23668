"""The interface through which `AsyncLLM` reaches an engine, wherever that runs."""

from collections.abc import Set
from typing import Protocol

from octavo.core.messages import EngineInput, Report
from octavo.core.step import Limits


class Listener(Protocol):
    """The receiver of what an engine says. Its methods are called on a thread of the client's."""

    @property
    def restart_barriers(self) -> Set[str]:
        """Why a new engine would differ from this one. With any reason, a death is fatal."""

    def on_report(self, report: Report) -> None: ...

    def on_failure(self, reason: str) -> None:
        """The engine is gone for good."""


class EngineClient(Protocol):
    """A connection to one engine, or to several behind a `Router`."""

    def open(self, listener: Listener) -> Limits:
        """Wait until the model is loaded."""

    def send(self, message: EngineInput) -> None:
        """Queue a message for the engine, without waiting."""

    def close(self) -> None: ...
