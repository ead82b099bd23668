"""Flags from dataclasses."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

T = TypeVar("T")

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
