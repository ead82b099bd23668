"""The kinds of cache that a layer can keep. The runner sizes memory by them, and the scheduler
learns from them which pages a sequence needs.
"""

import math
from fractions import Fraction
from typing import ClassVar, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

S = TypeVar("S", bound="CacheSpec")


class CachePart(NamedTuple):
    """The shape of one tensor that a layer caches for each token, such as its keys."""

    heads: int
    head_size: int
    ratio: int = 1
    """The tokens that are pooled into one entry. A page holds a whole number of entries."""

    @property
    def elements(self) -> Fraction:
        """How many numbers it has for each token."""
        return Fraction(self.heads * self.head_size, self.ratio)


class CacheSpec(Struct, frozen=True, kw_only=True, tag=True):
    """What a layer caches, and the rules for reusing it. Each kind of cache is a subclass."""

    parts: tuple[CachePart, ...] = ()
    shared: ClassVar[bool] = True
    """Whether a prefix hit needs its pages, which therefore stay cached once they are full."""

    @property
    def kind(self: S) -> S:
        """The spec without its shapes. Layers of one kind can share a page table."""
        return replace(self, parts=())

    @property
    def elements(self) -> Fraction:
        """How many numbers the layer caches for each token."""
        return sum((part.elements for part in self.parts), Fraction())

    def first_needed(self, position: int) -> int:
        """A token in the oldest page that is read to compute `position`."""
        return 0

    def peak_pages(self, tokens: int, step_tokens: int, page_size: int) -> int:
        """The most pages held at once for the sequence's own `tokens`, in steps of that size."""
        return -(-tokens // page_size)


class FullCache(CacheSpec, frozen=True):
    """The cache of full attention: an entry for every token so far."""


class WindowCache(CacheSpec, frozen=True):
    """The cache of sliding-window attention. Pages behind the window are freed, and a prefix hit
    does not need them.
    """

    window: int

    def first_needed(self, position: int) -> int:
        return max(position - self.window + 1, 0)

    def peak_pages(self, tokens: int, step_tokens: int, page_size: int) -> int:
        # One more, because the window need not start where a page does.
        return -(-min(tokens, self.window + step_tokens + page_size) // page_size)


class PendingCache(CacheSpec, frozen=True):
    """The cache of the tokens that wait to be pooled into one entry. No such group of tokens spans
    two pages, so a page is needed only until it is full, and never by a prefix hit.
    """

    shared = False

    def first_needed(self, position: int) -> int:
        return position

    def peak_pages(self, tokens: int, step_tokens: int, page_size: int) -> int:
        return -(-min(tokens, step_tokens + page_size) // page_size)


class CrossCache(CacheSpec, frozen=True):
    """The cache of cross-attention: an entry for each of the encoder's states, and none for the
    sequence's own tokens. Its pages are written once, and hit all together or not at all.
    """

    def peak_pages(self, tokens: int, step_tokens: int, page_size: int) -> int:
        return 0


AnyCacheSpec = FullCache | WindowCache | PendingCache | CrossCache
"""Every kind, listed so that a message can carry one."""


class StateSpec(Struct, frozen=True):
    """What a recurrent layer keeps of a sequence, however long: a float32 tensor of each shape.

    A state is valid at one position only, so it lives in a slot of its own pool and not in pages.
    """

    shapes: tuple[tuple[int, ...], ...]

    @property
    def bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))
