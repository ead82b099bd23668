"""Octavo's public surface, a line for each thing that a user may rely on.

`make snapshot` writes it to `surface.txt`.
"""

import dataclasses
import enum
import inspect
import re
import typing
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from unittest import mock

import torch
from typing_extensions import get_overloads

import octavo
from octavo import cli, ops
from octavo.core.options import EngineOptions
from octavo.evaluation import OctavoLM
from octavo.models.architecture import Names
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama
from octavo.server.app import build_app
from octavo.server.options import HttpOptions

SNAPSHOT = Path(__file__).with_name("surface.txt")
INTERNAL_MEMBERS = {
    *(
        f"octavo.{frontend}.{name}"
        for frontend in ("LLM", "AsyncLLM", "AsyncLLMEngine")
        for name in ("classifier", "embedder", "pooling_task", "scoring")
    ),
    *(
        f"octavo.{frontend}.{name}"
        for frontend in ("AsyncLLM", "AsyncLLMEngine")
        for name in ("over", "prepare", "prepare_pooling")
    ),
}


def surface() -> set[str]:
    lines = {*commands([]), *routes(), *torch_ops()}
    lines |= {f"octavo.LLM({name}=)" for name in keywords(EngineOptions())}
    for module in octavo, ops:
        for name in module.__all__:
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    for value in Names, Decoder, like_llama, OctavoLM:  # The docs show only how to call these.
        name = f"{value.__module__}.{value.__name__}"
        lines |= {name, *parameters(name, value)}
    return lines


def describe(name: str, value: object) -> Iterator[str]:
    yield name
    if inspect.isclass(value) and issubclass(value, ops.QuantizedWeight):
        return  # The docs name these classes, but not their fields.
    if isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{member}" for member in value.__members__)
    elif inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("octavo")]
        members = {m for base in ours for m in [*vars(base), *inspect.get_annotations(base)]}
        for member in members:
            if not member.startswith("_") and f"{name}.{member}" not in INTERNAL_MEMBERS:
                yield from describe(f"{name}.{member}", getattr(value, member, None))
        with suppress(ValueError):  # A TypedDict has no signature.
            yield from parameters(name, value)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        for form in get_overloads(value) or [value]:
            yield from parameters(name, form)


def parameters(name: str, function: typing.Any) -> Iterator[str]:
    """`f(0: x)` may be given first, `f(x=)` by name, and `f(x?)` may be left out."""
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(given):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name}({place}: {parameter.name})"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name}({parameter.name}=)"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}?)"


def keywords(options: typing.Any) -> Iterator[str]:
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        yield from keywords(value) if dataclasses.is_dataclass(value) else [field.name]


def torch_ops() -> Iterator[str]:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("octavo::") and not name.endswith(".native"):
            yield f"torch.ops.{name.replace('::', '.')}"


def commands(words: list[str]) -> Iterator[str]:
    """The subcommands and flags that `--help` shows."""
    name = " ".join(["octavo", *words])
    yield name
    if words == ["lm-eval"]:  # Its flags are the harness's.
        return
    with redirect_stdout(StringIO()) as output, suppress(SystemExit):
        cli.main([*words, "--help"])
    usage, _, text = re.sub(r"\x1b\[[0-9;]*m", "", output.getvalue()).partition("\n\n")
    for entry in re.findall(r"^\W (-.*?)(?:  |$)", text, re.M):
        yield from (f"{name} {flag}" for flag in re.findall(r"(?:^|, )(--?\w[\w-]*)", entry))
    if choices := re.search(r"(?:\]|\n)\s*\{([\w,-]+)\}", usage):
        for word in choices[1].split(","):
            yield from commands([*words, word])


def routes() -> Iterator[str]:
    """Each route, and each field of its body."""
    options = HttpOptions(enable_training_routes=True)
    document = build_app(mock.MagicMock(), mock.MagicMock(), options).openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            for body in operation.get("requestBody", {}).get("content", {}).values():
                kind = body["schema"].get("$ref", "").rpartition("/")[2]
                fields = document["components"]["schemas"].get(kind, {}).get("properties", ())
                yield from (f"{method.upper()} {path} {field}" for field in fields)


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(surface())))
