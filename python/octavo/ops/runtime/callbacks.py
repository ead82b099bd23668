"""Python callbacks within a forward pass, which a recorded CPU graph calls at each replay."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

Callback = Callable[..., None]

recorder: ContextVar[Callable[[Callback, tuple[Tensor, ...]], None] | None] = ContextVar(
    "recorder", default=None
)


def callback(function: Callback, *tensors: Tensor) -> None:
    """Call `function(*tensors)`, which works in place and may use any torch op.

    Each tensor has a row for each token. A replay passes only the rows of its own step.
    """
    if record := recorder.get():
        record(function, tensors)
    else:
        function(*tensors)
