"""What the checks of `octavo doctor` yield."""

from typing import NamedTuple


class Fact(NamedTuple):
    """One line of the description of the installation."""

    label: str
    text: str


class Problem(NamedTuple):
    """Something that is wrong, and what to do about it."""

    cause: str
    cure: str
    serious: bool = True
    """If False, Octavo works, but could be faster."""


Finding = Fact | Problem
