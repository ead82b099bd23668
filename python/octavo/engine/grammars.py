"""What the engine needs of grammars, which the frontend implements with its tokenizer."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property, partial
from typing import Protocol
from weakref import WeakValueDictionary

SLOW_SECONDS = 0.05
"""A grammar that keeps a step waiting this long counts as slow."""
MOST_CPU_SECONDS = 0.5
"""The limit for building one mask."""


class GrammarError(Exception):
    """The failure of a grammar, which ends its own request and no other."""


class Matcher(Protocol):
    """One sequence's place in a grammar. Only a commit moves it, so it outlasts preemption."""

    def mask(self) -> bytes:
        """The tokens that may come next: bit `t % 8` of byte `t // 8` is set for token `t`."""

    def advance(self, token: int) -> bool:
        """Move past a token, or raise `GrammarError`. True if nothing can follow it."""

    def copy(self) -> "Matcher": ...


class Grammar(Protocol):
    """A compiled grammar, which any number of sequences can follow."""

    def start(self) -> Matcher: ...


class Compiler(Protocol):
    """A compiler of grammars in Lark."""

    def submit(self, source: str) -> Future[Grammar]:
        """Compile on another thread. The future may raise `GrammarError`."""


class _Builder:
    """The thread that builds one grammar's masks. No limit of a parser's can interrupt a mask."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "octavo-masks")
        self._jobs: deque[Future[list[bytes]]] = deque()

    def submit(self, job: Callable[[], list[bytes]]) -> Future[list[bytes]]:
        self._jobs.append(self._thread.submit(job))
        return self._jobs[-1]

    def is_idle(self) -> bool:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft()
        return not self._jobs


_builders: WeakValueDictionary[Future[Grammar], _Builder] = WeakValueDictionary()


class Constraint:
    """A sequence's matcher and next masks, for a grammar that may still be compiling.

    Sequences with one grammar share a thread, so however many they are, they delay only each other.
    """

    def __init__(self, grammar: Future[Grammar], generated: Iterable[int] = ()) -> None:
        self._grammar, self._generated = grammar, tuple(generated)
        self._builder = _builders.setdefault(grammar, _Builder())
        self._masks: Future[list[bytes]] | None = None
        self.cost = 0.0
        """CPU seconds of the slowest mask since `advance`, which may take nearly as many."""
        self.slow = False
        """Whether the last masks kept a step waiting. The next is then built before its step."""

    @property
    def ready(self) -> bool:
        """Whether `advance` would wait for nothing. A grammar's matchers share a lock."""
        return self._grammar.done() and self._builder.is_idle()

    def masks(self, drafts: list[int]) -> Future[list[bytes]]:
        """The masks for the next token, and after each draft as far as the grammar allows them.

        Without drafts, the list may still have extra masks, from a step that was dropped.
        """
        if drafts or self._masks is None:
            self._masks = self._builder.submit(partial(self._build, drafts, time.monotonic()))
        return self._masks

    def advance(self, token: int) -> bool:
        if self.cost > MOST_CPU_SECONDS:
            raise GrammarError(
                f"it took over {MOST_CPU_SECONDS} seconds to find the tokens that may come next; "
                f"make it less ambiguous"
            )
        self._masks, self.cost = None, 0.0
        return self._matcher.advance(token)

    def abandon(self) -> None:
        if self._masks:
            self._masks.cancel()

    def _build(self, drafts: list[int], asked: float) -> list[bytes]:
        masks = []
        with suppress(GrammarError):
            masks.append(self._mask_of(self._matcher))
            ahead = self._matcher.copy() if drafts else self._matcher
            for token in drafts:
                if self.cost > MOST_CPU_SECONDS or ahead.advance(token):
                    break
                masks.append(self._mask_of(ahead))
        self.slow = time.monotonic() - asked > SLOW_SECONDS
        return masks or [b"\x01"]  # Any token will do: `advance` reports the error in its place.

    def _mask_of(self, matcher: Matcher) -> bytes:
        start = time.thread_time()
        mask = matcher.mask()
        self.cost = max(self.cost, time.thread_time() - start)
        return mask

    @cached_property
    def _matcher(self) -> Matcher:
        matcher = self._grammar.result().start()
        for token in self._generated:  # By an earlier engine.
            matcher.advance(token)
        return matcher


class PatientConstraint(Constraint):
    """A constraint that waits for its grammar and masks, so that no plan depends on their speed."""

    @property
    def ready(self) -> bool:
        wait([self._grammar])
        return True

    def masks(self, drafts: list[int]) -> Future[list[bytes]]:
        wait([masks := super().masks(drafts)])
        self.slow = False
        return masks

    def _mask_of(self, matcher: Matcher) -> bytes:
        return matcher.mask()
