"""Finds any of many stop strings in a text that arrives a character at a time.

This is Aho and Corasick's automaton, so the time is linear in the text however nearly it matches.
A state is made only when a text first reaches it, so unused stop strings cost nothing but a sort.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter


@dataclass(slots=True, eq=False, repr=False)
class Match:
    """The longest ending of the text so far with which some stop string begins."""

    length: int
    candidates: range
    """The stop strings that begin so, by their indices in sorted order."""
    shorter: "Match | None" = None
    """The next longest such ending."""
    stop: str | None = None
    """The longest stop string that is complete here."""
    longer: dict[str, "Match"] = field(default_factory=dict)
    """The match after one more character, by that character."""


class StopStrings:
    """A request's stop strings. Its samples share this, and each keeps its own `Match`."""

    def __init__(self, stops: Iterable[str] = ()) -> None:
        self._stops = sorted(set(stops))
        self.start = Match(0, range(len(self._stops)))

    def __bool__(self) -> bool:
        return bool(self._stops)

    def after(self, match: Match, character: str) -> Match:
        """The match once the text has grown by a character."""
        growing: list[tuple[Match, range]] = []
        ending: Match | None = match
        while ending and character not in ending.longer:
            if candidates := self._going_on(ending, character):
                growing.append((ending, candidates))
            ending = ending.shorter
        reached = ending.longer[character] if ending else self.start
        for ending, candidates in reversed(growing):
            length, first = ending.length + 1, self._stops[candidates.start]
            stop = first if len(first) == length else reached.stop
            reached = ending.longer[character] = Match(length, candidates, reached, stop)
        return reached

    def _going_on(self, match: Match, character: str) -> range:
        """The candidates whose next character is this one."""
        key = itemgetter(slice(match.length, match.length + 1))
        first, end = match.candidates.start, match.candidates.stop
        first = bisect_left(self._stops, character, first, end, key=key)
        return range(first, bisect_right(self._stops, character, first, end, key=key))
