"""Running one of transformers' models only as far as one of its modules."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn
from torch.utils.hooks import RemovableHandle

from octavo.weights.repository import LoadError


class _Reached(Exception):
    """Ends a forward pass early. Its argument is what was wanted from it."""


def output_of(module: nn.Module, run: Callable[[], object]) -> Any:
    """What `module` returns during `run`, which then goes no further."""
    return _until(module.register_forward_hook(lambda _, __, output: _stop(output)), run)


def keywords_of(module: nn.Module, run: Callable[[], object]) -> dict[str, Any]:
    """The keywords with which `run` calls `module`. It then goes no further."""
    hook = module.register_forward_pre_hook(lambda _, __, given: _stop(given), with_kwargs=True)
    return dict(_until(hook, run))


def _stop(value: object) -> NoReturn:
    raise _Reached(value)


def _until(hook: RemovableHandle, run: Callable[[], object]) -> Any:
    try:
        with hook:
            run()
    except _Reached as reached:
        return reached.args[0]
    raise LoadError("it does not call its decoder as a module")
