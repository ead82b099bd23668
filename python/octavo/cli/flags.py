"""Flags from dataclasses."""

import json
import re
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

T = TypeVar("T")

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}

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


def _count(word: str) -> int:
    if not (match := re.fullmatch(r"([+-]?\d+(?:_\d+)*)([kmgKMG]?)", word)):
        raise ValueError(f"{word!r} is not a whole number, such as 4096, 4K (4,096) or 4k (4,000)")
    return int(match[1]) * _SUFFIXES[match[2]]


def parse(schema: type[T], argv: Sequence[str] | None) -> T:
    """Fill in a dataclass. Nested groups give flat flags, as vLLM's are."""
    conf = tyro.conf
    return tyro.cli(
        schema,
        prog="octavo",
        description="Run and serve large language models.",
        args=argv,
        config=(
            conf.OmitArgPrefixes,
            conf.OmitSubcommandPrefixes,
            conf.DisallowNone,
        ),
        registry=_registry,
    )
