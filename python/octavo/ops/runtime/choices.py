"""The winners, in this process, among GPU kernels that were timed against each other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from octavo.ops.runtime import invariance

T = TypeVar("T")

_winners: dict[str, list[tuple[int, Any]]] = {}


class Contest(NamedTuple):
    """The ways to do one kind of work at one size."""

    kind: str
    """All that the fastest way depends on, but the size."""
    size: int
    options: Sequence[Any]
    """The first is what a rule would take."""
    prepare: Callable[[], Callable[[Any], object]]
    """Makes inputs, and returns a function that does the work with a given option."""


def choose(kind: str, size: int, options: Sequence[T]) -> T:
    """The option that won at the next size that was timed, or at the largest. Otherwise the first.

    Under batch invariance it is always the first.
    """
    if kind not in _winners or invariance.required():
        return options[0]
    timed = _winners[kind]
    winner = next((option for most, option in timed if size <= most), timed[-1][1])
    return winner if winner in options else options[0]


def remember(kind: str, winners: Mapping[int, Any]) -> None:
    """Have `choose` follow these winners, by size."""
    _winners[kind] = sorted((dict(_winners.get(kind, ())) | dict(winners)).items())


def forget() -> None:
    _winners.clear()
