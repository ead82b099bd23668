"""Choosing among a model's GPU kernels by timing them, once for each card and build."""

import hashlib
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import torch

from octavo.core.step import Limits
from octavo.core.system.disk_cache import CacheEntry
from octavo.layers.attention import PagedAttention
from octavo.layers.base import Layer
from octavo.layers.linear import Linear
from octavo.layers.moe import Experts
from octavo.ops.checks.contests import Contests
from octavo.ops.moe.tiles import device_name
from octavo.ops.runtime import choices, fallbacks, invariance
from octavo.ops.runtime.choices import Contest
from octavo.runner.kernel_check import code_identity

_VERSION = 1  # Raise it when the contests change.
_MARGIN = 0.97  # The rule's kernel stays unless another takes less than this of its time.
_OPTION_BITS, _NONE_LEFT = 8, 2**63 - 1

Stopwatch = Callable[[Callable[[], object]], float]
"""Gives the seconds that a function's launches take."""


class KernelTuner:
    """The timing of one rank's kernels, between loading and the first step.

    `least` gives the least of the values that the model's ranks pass it. Without a `stopwatch`,
    only a real GPU is timed.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        limits: Limits,
        least: Callable[[int], int],
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._device, self._dtype, self._least = device, dtype, least
        self._contests = Contests(device, dtype, limits.max_step_tokens, limits.max_length)
        self._page_size = limits.page_size
        self._stopwatch = stopwatch or (GpuStopwatch(device) if device.type == "cuda" else None)

    def __call__(self, layers: Iterable[Layer], cached: torch.dtype) -> None:
        """Choose kernels for these loaded layers. Every rank of the model must call it."""
        if self._stopwatch is None or invariance.required():
            return
        found = (c for layer in layers for c in self._of(layer, cached))
        contests = {_number(contest): contest for contest in found}
        card = code_identity(self._device), device_name(self._device), str(self._dtype)
        entries = {
            number: CacheEntry("kernel-choices", _VERSION, (card, fallbacks.taken(), number), int)
            for number, contest in contests.items()
            if len(contest.options) > 1
        }
        own = {number: self._winner(contests[number], entry) for number, entry in entries.items()}
        agreed = self._agreed(own)
        for number, contest in contests.items():
            if agreed.get(number) != own.get(number):
                entries[number].write(agreed[number])
            choices.remember(contest.kind, {contest.size: contest.options[agreed.get(number, 0)]})

    def _of(self, layer: Layer, cached: torch.dtype) -> Iterator[Contest]:
        match layer:
            case Linear():
                yield from self._contests.linear(layer.packed)
            case Experts():
                yield from self._contests.experts(layer.packed)
            case PagedAttention() if layer.takes_long_chunks:
                heads = layer.heads, layer.kv_heads, layer.head_size
                yield from self._contests.attention(*heads, self._page_size, cached)

    def _winner(self, contest: Contest, entry: CacheEntry[int]) -> int:
        """The winner's index. One that cannot be kept is not used: a restart might find another."""
        if (kept := entry.read()) is None:
            kept = entry.settle(self._fastest(contest))
        return kept if kept is not None and 0 <= kept < len(contest.options) else 0

    def _fastest(self, contest: Contest) -> int:
        assert self._stopwatch
        times = [math.inf] * len(contest.options)
        try:
            work = contest.prepare()
            times = [self._stopwatch(partial(work, option)) for option in contest.options]
        except torch.OutOfMemoryError:  # If steps lack the room too, the profile run will say so.
            pass
        times[0] *= _MARGIN
        return times.index(min(times))

    def _agreed(self, own: dict[int, int]) -> dict[int, int]:
        """For each contest, the lowest index that any rank has. Ranks may have different contests.

        Each round settles the contest with the lowest number that is left on any rank.
        """
        left = dict(own)
        agreed: dict[int, int] = {}
        while True:
            first = min(
                (n << _OPTION_BITS | index for n, index in left.items()), default=_NONE_LEFT
            )
            if (first := self._least(first)) == _NONE_LEFT:
                return agreed
            number, index = divmod(first, 1 << _OPTION_BITS)
            if left.pop(number, None) is not None:
                agreed[number] = index


class GpuStopwatch:
    """A `Stopwatch` that finds L2 cold, as a step does, and leaves out the time of launching."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, function: Callable[[], object]) -> float:
        with torch.cuda.device(self._device):
            function()  # It may load code, or make a plan.
            marks = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(5)]
            for start, end in marks:
                for _ in range(8):  # The launches are queued while the GPU is busy with this.
                    self._filler.max()
                start.record()
                function()
                end.record()
            end.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in marks) / 1e3

    @cached_property
    def _filler(self) -> torch.Tensor:
        return torch.zeros(32 << 20, dtype=torch.int32, device=self._device)


def _number(contest: Contest) -> int:
    """A name of 48 bits that is the same in every process."""
    text = repr((contest.kind, contest.size, contest.options))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big")
