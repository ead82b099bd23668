"""What an examination yields."""

from typing import NamedTuple


class Fact(NamedTuple):
    label: str
    text: str


class Problem(NamedTuple):
    cause: str
    cure: str
    serious: bool = True
    """If not, Octavo works, but could be faster."""


Finding = Fact | Problem
