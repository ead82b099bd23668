"""Checks values against their annotations, so that a range is stated once, beside its field."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from enum import Enum
from functools import cache, wraps
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Side = Literal["left", "right"]
"""The end of a prompt that truncation cuts."""

Unsupported = Mapping[str, tuple[Any, ...]]
"""Fields that cannot be honoured, each with the values, beside None, that ask for nothing."""

C = TypeVar("C", bound=type[Any])


class InvalidValue(ValueError):
    """Bad input. `field` is the option or request field to blame."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(InvalidValue):
    """A prompt that does not fit. Client frameworks match this wording to shorten a history.

    `limit` is the most tokens of a prompt and its output. `length` is the prompt's, or None if it
    was refused before all of it was tokenised.
    """

    def __init__(
        self, limit: int, reason: str, field: str | None = "prompt", length: int | None = None
    ) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, but {reason}", field
        )
        self.limit = limit
        self.length = length

    def __reduce__(self) -> tuple[Any, ...]:
        return InvalidValue, (str(self), self.field)  # For a process pool to hand back.


def checked(name: str, value: Any, annotation: Any) -> Any:
    """A copy of `value` as the plain type that `annotation` describes."""
    try:
        return msgspec.convert(_plain(value), annotation)
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = f"use one of {', '.join(known)}" if (known := _choices(annotation)) else error
        raise InvalidValue(f"{name}={reprlib.repr(value)} is not valid: {cause}", name) from None


def refuse_unsupported(fields: Mapping[str, Any], unsupported: Unsupported) -> None:
    for name, harmless in unsupported.items():
        if fields.get(name) is not None and _plain(fields[name]) not in harmless:
            raise InvalidValue(f"{name} is not supported; leave it out", name)


def refusing(unsupported: Unsupported) -> Callable[[C], C]:
    """Makes a dataclass take these keywords too, to drop a harmless value and refuse any other."""

    def decorate(cls: C) -> C:
        initialise = cls.__init__

        @wraps(initialise)
        def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
            refuse_unsupported(keywords, unsupported)
            own = {name: value for name, value in keywords.items() if name not in unsupported}
            initialise(self, *arguments, **own)

        cls.__init__ = __init__
        return cls

    return decorate


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """The cure for a misspelled name, if a known one is close to it."""
    close = get_close_matches(name, known, 1, cutoff=0.8)
    return f"did you mean {close[0]}?" if close else None


def _choices(annotation: Any) -> list[str]:
    """The values of a `Literal`, optional or not."""
    members = [each for each in get_args(annotation) if each is not NoneType]
    if get_origin(annotation) is Union and len(members) == 1:
        return _choices(members[0])
    return list(map(repr, members)) if get_origin(annotation) is Literal else []


def check_fields(instance: Any) -> None:
    """Check and normalise each field of a dataclass. `None` stands for a field's default."""
    annotations = _annotations(instance.__class__)
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if value is field.default or _is_checked_already(value, annotations[field.name]):
            continue
        try:
            value = checked(field.name, value, annotations[field.name])
        except InvalidValue:
            if value is not None or field.default is dataclasses.MISSING:
                raise
            value = field.default
        object.__setattr__(instance, field.name, value)


def _is_checked_already(value: Any, annotation: Any) -> bool:
    """A dataclass checks itself, so it need only be of the right type."""
    return dataclasses.is_dataclass(value) and type(value) in (annotation, *get_args(annotation))


@cache
def _annotations(cls: Any) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


def _plain(value: Any) -> Any:
    """Arrays, their scalars, enums and paths, as the built-in values that they stand for."""
    if isinstance(value, list | tuple | range):
        return [item.tolist() if hasattr(item, "tolist") else item for item in value]
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    return value.tolist() if hasattr(value, "tolist") else value
