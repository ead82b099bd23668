"""Constraints on an output, and the request field to blame when one cannot be met."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.core.validation import InvalidValue


class Constraint(NamedTuple):
    """The shape that an output must have, and the request field that asked for it."""

    params: StructuredOutputsParams
    field: str


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Report a bad constraint under the name that the request gave it."""
    try:
        yield
    except InvalidValue as error:
        if error.field not in ("structured_outputs", "json", "regex", "choice", "grammar"):
            raise
        raise InvalidValue(f"{field}: {str(error).removeprefix(f'{field}: ')}", field) from None
