"""Checking a trainer's calls, and turning them into an engine's operations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from octavo.core.lifecycle import LoadWeights, Memory, NamedTensor, Sleep, WakeUp
from octavo.core.options import EngineOptions
from octavo.core.validation import InvalidValue, checked
from octavo.weights.repository import Repository

Weights = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
Tag = Literal["weights", "kv_cache", "scheduling"]


class Training:
    """The trainer's side of an engine. `by_reference`: its runner is in this process."""

    def __init__(self, options: EngineOptions, by_reference: bool) -> None:
        self.options, self._by_reference = options, by_reference
        self.asleep: set[Tag] = set()

    def loads(self, weights: Weights) -> Iterator[LoadWeights]:
        """The operations for these weights. Run each before asking for the next."""
        self.check_replaceable()
        pairs = list(weights.items()) if isinstance(weights, Mapping) else weights
        if not isinstance(pairs, Iterable):
            raise InvalidValue(
                f"weights must be (name, tensor) pairs, not {pairs!r:.60}", "weights"
            )
        # A list's tensors exist already, whereas a generator may write each over the last.
        together = self._by_reference and isinstance(pairs, Sequence)
        batches = [pairs] if together else ([pair] for pair in pairs)
        return (LoadWeights(list(map(self._named, batch))) for batch in batches)

    def check_replaceable(self) -> None:
        model = self.options.model
        if model.load_format == "sharded_state" or Repository(model).gguf:
            raise InvalidValue(
                "the weights of a sharded checkpoint or a GGUF file cannot be replaced; load the "
                'original checkpoint, or pass load_format="dummy"'
            )

    def sleep(self, level: int) -> Sleep | None:
        """The operation for a level of sleep. Level 0 only stops scheduling, and needs none."""
        if checked("level", level, Literal[0, 1, 2]) == 0:
            return None
        if not self.options.training.enable_sleep_mode:
            raise InvalidValue("sleeping needs enable_sleep_mode=True at the start", "level")
        if level == 2:
            self.check_replaceable()
        return Sleep(discard=level == 2)

    def note_sleep(self, operation: Sleep | None) -> None:
        self.asleep |= {"scheduling", "weights", "kv_cache"} if operation else {"scheduling"}

    def wake_up(self, tags: Sequence[Tag] | None) -> tuple[WakeUp, set[Tag]]:
        """The operation for these tags, and what stays asleep after it."""
        woken = self.asleep if tags is None else set(checked("tags", tags, list[Tag]))
        memory: list[Memory] = [each for each in ("weights", "kv_cache") if each in woken]
        left = self.asleep - woken
        # Scheduling goes on by itself once all the memory is back.
        return WakeUp(memory), set() if memory and left == {"scheduling"} else left

    def check_awake(self) -> None:
        if tags := sorted(self.asleep - {"scheduling"}):
            raise InvalidValue(f"the engine is asleep; first call wake_up({tags})")

    def _named(self, pair: Any) -> NamedTensor:
        match pair:
            case (str(name), Tensor() as tensor):
                if tensor.is_meta or type(tensor.detach()) is not Tensor or tensor.is_sparse:
                    raise InvalidValue(
                        f"{name} must be a plain tensor with values; gather it first"
                    )
                data: Any = tensor.detach()
                if not self._by_reference:
                    data = data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
                dtype = str(tensor.dtype).removeprefix("torch.")
                return NamedTensor(name, dtype, tuple(tensor.shape), data)
        raise InvalidValue(f"weights must be (name, tensor) pairs, not {pair!r:.60}", "weights")
