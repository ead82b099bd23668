"""Parsing command-line flags into dataclasses, with tyro."""

import json
import re
from collections.abc import Sequence
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

T = TypeVar("T")

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_FLAG = re.compile(r"--.+|-[a-z]{1,2}")

_registry = ConstructorRegistry()


@_registry.primitive_rule
def _json_object(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    if info.type != dict[str, Any] | None:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: json.loads(words[0]),
        is_instance=lambda value: isinstance(value, dict | None),
        str_from_instance=lambda value: [json.dumps(value)],
    )


@_registry.primitive_rule
def _optional_count(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    members = {get_args(m)[0] if get_origin(m) is Annotated else m for m in get_args(info.type)}
    if get_origin(info.type) not in (Union, UnionType) or members != {int, NoneType}:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: _count(words[0]),
        is_instance=lambda value: isinstance(value, int | None),
        str_from_instance=lambda value: [str(value)],
    )


@_registry.primitive_rule
def _texts(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    """The rule for a list flag, whose values `_gathered` has joined into one JSON word."""
    if not _is_list(info.type):
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="STR [STR ...]",
        instance_from_str=lambda words: tuple(json.loads(words[0])),
        is_instance=lambda value: isinstance(value, tuple | None),
        str_from_instance=lambda value: [" ".join(value) if value else "none"],
    )


def _is_list(annotation: Any) -> bool:
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return any(map(_is_list, get_args(annotation)))
    return get_origin(annotation) is tuple


def _list_flags(schema: Any, argv: Sequence[str]) -> set[str]:
    """The list flags of a dataclass, its groups, and the subcommand that the first word names."""
    flags, first = set(), re.sub("[-_]", "", argv[0]) if argv else None
    for name, hint in get_type_hints(schema).items():
        if _is_list(hint):
            flags.add(f"--{name}".replace("_", "-"))
        elif is_dataclass(hint):
            flags |= _list_flags(hint, argv)
        for command in get_args(hint):
            if is_dataclass(command) and getattr(command, "__name__", "").lower() == first:
                flags |= _list_flags(command, argv[1:])
    return flags


def _gathered(argv: Sequence[str], flags: set[str]) -> list[str]:
    """The words, with each of `flags` once and all its values. tyro would keep only the last."""
    words: list[str | tuple[str, list[str]]] = []
    lists: dict[str, list[str]] = {}
    values = None
    for index, word in enumerate(argv):
        name, equals, value = word.partition("=")
        if word == "--":
            words += argv[index:]
            break
        if (flag := name.replace("_", "-")) in flags:
            if flag not in lists:
                words.append((flag, lists.setdefault(flag, [])))
            lists[flag] += [value] if equals else []
            values = None if equals else lists[flag]
        elif values is not None and not _FLAG.fullmatch(name):
            values.append(word)
        else:
            words.append(word)
            values = None
    return [word if isinstance(word, str) else f"{word[0]}={json.dumps(word[1])}" for word in words]


def _count(word: str) -> int:
    if not (match := re.fullmatch(r"([+-]?\d+(?:_\d+)*)([kmgKMG]?)", word)):
        raise ValueError(f"{word!r} is not a whole number, such as 4096, 4K (4,096) or 4k (4,000)")
    return int(match[1]) * _SUFFIXES[match[2]]


def parse(schema: type[T], argv: Sequence[str]) -> T:
    """Fill in a dataclass. Nested groups give flat flags, as vLLM's are."""
    conf = tyro.conf
    return tyro.cli(
        schema,
        prog="octavo",
        description="Run and serve large language models.",
        args=_gathered(argv, _list_flags(schema, argv)),
        config=(
            conf.OmitArgPrefixes,
            conf.OmitSubcommandPrefixes,
            conf.DisallowNone,
        ),
        registry=_registry,
    )
