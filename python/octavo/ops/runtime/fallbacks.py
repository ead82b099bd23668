"""The GPU kernels that failed the start-up check in this process, and their replacements."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.native import _C

P = ParamSpec("P")
R = TypeVar("R")

_portable: set[str] = set()
_withdrawn: set[str] = set()
_substitutes: dict[str, Callable[..., Any]] = {}


def use_portable(*kernels: str) -> None:
    """Keep these functions of `_C` off the tensor cores."""
    for kernel in kernels:
        _portable.add(kernel)
        _C.set_portable_only(kernel, True)


def is_portable(kernel: str) -> bool:
    return kernel in _portable


def withdraw(kernel: str) -> None:
    """Disable a function of `_C`. Its callers ask `is_withdrawn`, and use another kernel."""
    _withdrawn.add(kernel)


def is_withdrawn(kernel: str) -> bool:
    return kernel in _withdrawn


def substitute(op: str, function: Callable[..., Any]) -> None:
    """Have a `replaceable` op call this function of plain torch for tensors on a GPU."""
    _substitutes[op] = function


def replaceable(op: Callable[P, R]) -> Callable[P, R]:
    """Mark an op that `substitute` can replace."""
    name = op.__name__

    @functools.wraps(op)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if name in _substitutes and any(isinstance(x, Tensor) and is_gpu(x.device) for x in args):
            return _substitutes[name](*args, **kwargs)
        return op(*args, **kwargs)

    return call


def in_torch() -> bool:
    """Whether plain torch stands in for any op. That may wait for the GPU, so no graph holds it."""
    return bool(_substitutes)


def in_use() -> bool:
    return bool(_portable or _withdrawn or _substitutes)


def taken() -> list[list[str]]:
    """The kernels that are portable, withdrawn and substituted."""
    return [sorted(names) for names in (_portable, _withdrawn, _substitutes)]


def restore() -> None:
    """Undo every fallback."""
    for kernel in _portable:
        _C.set_portable_only(kernel, False)
    _portable.clear()
    _withdrawn.clear()
    _substitutes.clear()
