"""What the engine needs of grammars. Whoever has the tokenizer provides it."""

from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import Protocol


class GrammarError(Exception):
    """A grammar cannot go on. It ends its own request, and no other."""


class Matcher(Protocol):
    """One sequence's place in a grammar. It moves only at a commit, so preemption leaves it be."""

    def mask(self) -> bytes:
        """The tokens that may come next: bit `t % 8` of byte `t // 8` is set for token `t`."""

    def advance(self, token: int) -> bool:
        """Move past a token, or raise `GrammarError`. True if nothing can follow it."""

    def copy(self) -> "Matcher": ...


class Grammar(Protocol):
    def start(self) -> Matcher: ...


class Compiler(Protocol):
    def submit(self, source: str) -> Future[Grammar]:
        """Compile on another thread. The future may raise `GrammarError`."""


class Constraint:
    """A sequence's hold on its request's grammar, which may still be compiling."""

    def __init__(self, grammar: Future[Grammar]) -> None:
        self._grammar = grammar

    @property
    def ready(self) -> bool:
        return self._grammar.done()

    def masks(self, drafts: list[int]) -> list[bytes]:
        """For the next token, and after each draft as far as the grammar could follow them."""
        try:
            masks = [self._matcher.mask()]
        except GrammarError:
            return [b"\x01"]  # Any token will do: `advance` reports the error in its place.
        ahead = self._matcher.copy() if drafts else self._matcher
        with suppress(GrammarError):
            for token in drafts:
                if ahead.advance(token):
                    break
                masks.append(ahead.mask())
        return masks

    def advance(self, token: int) -> bool:
        return self._matcher.advance(token)

    @cached_property
    def _matcher(self) -> Matcher:
        return self._grammar.result().start()
