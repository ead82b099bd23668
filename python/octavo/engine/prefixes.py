"""The prefix index: one object for each distinct run of full pages."""

import hashlib
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from msgspec import msgpack

from octavo.core.messages import TokenLogprobs
from octavo.core.transfers import STATE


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
    is_landmark: bool = False
    """Whether a hit is likely to end with it, so that the pages of windows should stay for one."""
    length: int = 0
    """How many pages it has, with those before it."""
    digest: bytes = b""
    """Its name outside this process, if the index gives names."""

    def place_of(self, part: int) -> int | None:
        """Its cached page of a cache group, or for `STATE` the slot of its snapshot."""
        return self.states.get(0) if part == STATE else self.pages.get(part)


@dataclass(eq=False)
class Claim:
    """A running sequence's promise to compute some prefixes, which others may wait for."""

    num_top_logprobs: int


class PrefixIndex:
    """A table of prefixes, keyed by their parent and their tokens themselves, so a match is exact.

    A prefix lives as long as a cached page, a sequence or a longer prefix refers to it.
    With `named`, each prefix of tokens also gets a SHA-256 of its key and its parent's digest.
    A namespace must then be made of strings, numbers, None and tuples.
    """

    def __init__(self, named: bool = False) -> None:
        self._named = named
        self._prefixes: WeakValueDictionary[Hashable, Prefix] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._prefixes)

    def get(self, namespace: Hashable, parent: Prefix | None, tokens: list[int]) -> Prefix:
        """The prefix that extends `parent` by these tokens. It is made if there is none."""
        # A parent outlives its children's entries, so its id cannot be reused under them.
        content = array("i", tokens).tobytes()
        key = namespace, id(parent), content
        prefix = self._prefixes.get(key)
        if prefix is None:
            prefix = self._prefixes[key] = Prefix(parent, length=parent.length + 1 if parent else 1)
            if self._named and tokens:
                described = msgpack.encode((namespace, parent and parent.digest, content))
                prefix.digest = hashlib.sha256(described).digest()
        return prefix
