"""The operations by which a trainer pauses an engine, replaces its weights and frees its memory."""

from typing import Any, Literal

from msgspec import Struct

Memory = Literal["weights", "kv_cache"]
"""What an engine can give back while it sleeps."""


class NamedTensor(Struct, frozen=True):
    """A new weight, under its name in the checkpoint."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: Any
    """The tensor itself within one process, and its bytes between two."""


class Pause(Struct, frozen=True, tag=True):
    """Hold new requests back. Returns whether no other is left running."""

    drain: bool
    """Whether the others go on until they end. If not, they stand still."""


class Resume(Struct, frozen=True, tag=True):
    """Put any new weights to use, and go on. Refused while the engine sleeps or lacks weights."""


class LoadWeights(Struct, frozen=True, tag=True):
    """Replace some weights. The engine stands still until `Resume`."""

    tensors: list[NamedTensor]


class Sleep(Struct, frozen=True, tag=True):
    """Free the cache, and move the weights to the host or else `discard` them."""

    discard: bool


class WakeUp(Struct, frozen=True, tag=True):
    """Take memory again."""

    memory: list[Memory]


class CommitWeights(Struct, frozen=True, tag=True):
    """The engine's word to its runners that an update is over."""


LifecycleOperation = Pause | Resume | LoadWeights | Sleep | WakeUp
RunnerChange = LoadWeights | CommitWeights | Sleep | WakeUp
"""What every runner of an engine does alike, with no sequence running."""


class ChangeOutcome(Struct, omit_defaults=True):
    """One runner's answer to a `RunnerChange`."""

    error: str | None = None
    """What was wrong with the caller's request."""
    unknown: list[str] = []
    """The tensors that this runner has no place for. Another stage of a pipeline may."""
