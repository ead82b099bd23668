"""What the table is made of: a row for each argument, and in it a case for each kind of value."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["honoured", "accepted", "refused"]


@dataclass(frozen=True)
class Case:
    """The answer to some values of an argument, or to any if it lists none."""

    kind: Kind
    values: tuple[Any, ...] = ()
    note: str = ""
    """Why it changes nothing, what to do instead, or how its value is converted."""
    option: str = ""
    """The option that honours it. After a dot comes a key of that option's dictionary."""
    convert: Callable[[Any], Any] | None = None
    fixed: Any = None
    """The value that the option gets, if that is not the argument's own."""

    def matches(self, value: Any) -> bool:
        return not self.values or value in self.values

    def setting(self, value: Any) -> Any:
        """The option's value for this value of the argument."""
        if self.fixed is not None:
            return self.fixed
        return self.convert(value) if self.convert else value


@dataclass(frozen=True)
class Row:
    """One argument. The first case that matches its value decides."""

    default: Any
    """vLLM's default, or None. It shows whether the flag is a switch, or takes several values."""
    cases: tuple[Case, ...]


Table = dict[str, Row]


def row(default: Any, *cases: Case) -> Row:
    return Row(default, cases)


def accept(why: str, *values: Any) -> Case:
    return Case("accepted", values, why)


def refuse(cure: str, *values: Any) -> Case:
    return Case("refused", values, cure)


def becomes(option: str, *values: Any, fixed: Any = None) -> Case:
    return Case("honoured", values, option=option, fixed=fixed)


def converted(option: str, convert: Callable[[Any], Any], note: str = "") -> Case:
    return Case("honoured", (), note, option, convert)


def off(*values: Any) -> Case:
    """The case for values that ask for nothing."""
    return accept("", *values)


def accepted(why: str, /, **defaults: Any) -> Table:
    """Rows that change nothing here, whatever their value."""
    return {name: row(default, accept(why)) for name, default in defaults.items()}


def refused(cure: str, /, **defaults: Any) -> Table:
    """Rows that are refused, unless the value is vLLM's default."""
    return {
        name: row(default, *([] if is_empty(default) else [off(default)]), refuse(cure))
        for name, default in defaults.items()
    }


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | set | dict) and not value)


def joined(parts: Iterable[Table]) -> Table:
    table: Table = {}
    for part in parts:
        assert not (twice := table.keys() & part.keys()), f"{twice} have two rows"
        table |= part
    return table


def lower(value: Any) -> str:
    return str(value).lower()
