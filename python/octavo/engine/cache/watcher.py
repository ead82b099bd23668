"""How a feature follows what the prefix cache holds, without the cache knowing why."""

from collections.abc import Sequence

from octavo.engine.prefixes import Prefix


class CacheWatcher:
    """Is told of changes to the prefix cache. A part is a cache group's number, or `STATE`."""

    def published(self, prefixes: Sequence[Prefix]) -> None:
        """A sequence has computed the pages of these prefixes."""

    def released(self, prefixes: Sequence[Prefix]) -> None:
        """A sequence that went through these prefixes has stopped running."""

    def removed(self, prefix: Prefix, part: int, place: int, evicted: bool) -> None:
        """A page or a slot has left the cache: `evicted` for lack of room, or else withdrawn."""
