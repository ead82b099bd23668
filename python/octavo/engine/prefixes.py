"""The prefix index: one object for each distinct run of full pages."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from octavo.core.messages import TokenLogprobs


@dataclass(eq=False)
class Prefix:
    """A page of tokens in the context of all before it, and what is cached for it."""

    parent: "Prefix | None"
    pages: dict[int, int] = field(default_factory=dict)
    """The cached page of each cache group that has one."""
    logprobs: list[TokenLogprobs | None] = field(default_factory=list)
    num_top_logprobs: int = -1
    """How many top tokens each logprob keeps, or -1 without logprobs."""
    claim: "Claim | None" = None
    states: dict[int, int] = field(default_factory=dict)
    """Under key 0, the slot with a snapshot of the recurrent state after the page, if any."""
    wants_snapshot: bool = False
    """Whether the next sequence to compute the page should leave a snapshot that stays."""
    demand: int = 0
    """How many sequences have resumed from its snapshot. One that could not counts as two."""


@dataclass(eq=False)
class Claim:
    """A running sequence's promise to compute some prefixes, which others may wait for."""

    num_top_logprobs: int


class PrefixIndex:
    """A table of prefixes, keyed by their parent and their tokens themselves, so a match is exact.

    A prefix lives as long as a cached page, a sequence or a longer prefix refers to it.
    """

    def __init__(self) -> None:
        self._prefixes: WeakValueDictionary[Hashable, Prefix] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._prefixes)

    def get(self, namespace: Hashable, parent: Prefix | None, tokens: list[int]) -> Prefix:
        """The prefix that extends `parent` by these tokens. It is made if there is none."""
        # A parent outlives its children's entries, so its id cannot be reused under them.
        key = namespace, id(parent), array("i", tokens).tobytes()
        prefix = self._prefixes.get(key)
        if prefix is None:
            prefix = self._prefixes[key] = Prefix(parent)
        return prefix
