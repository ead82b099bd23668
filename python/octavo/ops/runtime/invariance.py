"""The switch that makes a GPU's ops give a token the same bits in any batch."""

from collections.abc import Iterator
from contextlib import contextmanager

from octavo.ops.runtime.native import _C
from octavo.ops.runtime.registry import constant


@constant
def required() -> bool:
    """Whether this thread's ops must not let the batch, or the clock, choose the order of a sum."""
    return _C.batch_invariant()


@contextmanager
def batch_invariant(on: bool = True) -> Iterator[None]:
    """A context in which this thread's GPU ops are batch-invariant, as a CPU's always are."""
    before = _C.batch_invariant()
    _C.set_batch_invariant(on)
    try:
        yield
    finally:
        _C.set_batch_invariant(before)
