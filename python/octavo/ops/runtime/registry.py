"""`torch.ops.octavo`: the ops as torch's dispatcher and compiler know them."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_compiling

P = ParamSpec("P")
R = TypeVar("R")

_library = torch.library.Library("octavo", "DEF")


def _only_writes(*args: Any, **kwargs: Any) -> None:
    """The fake of an op that returns nothing."""


def define(
    name: str, schema: str, body: Callable[..., Any], fake: Callable[..., Any] = _only_writes
) -> Any:
    """Register `body` for every device, and return the op. `name` may end in `.overload`."""
    _library.define(name + schema)
    _library.impl(name, body, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.octavo, packet), overload or "default")


def registered(
    *writes: str, fake: Callable[..., Any] = _only_writes, name: str = "", schema: str = ""
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as an op. It may change only the arguments named in `writes`.

    The dispatcher costs microseconds, so a call goes through it only while torch is compiling.
    """

    def register(body: Callable[P, R]) -> Callable[P, R]:
        signature = schema or torch.library.infer_schema(body, mutates_args=writes)
        op = define(name or body.__name__, signature, body, fake)

        @functools.wraps(body)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return op(*args, **kwargs) if is_compiling() else body(*args, **kwargs)

        return call

    return register


def constant(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.assume_constant_result`, without its seconds of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
