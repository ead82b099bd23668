"""Whether loading a prefix is faster than computing it, by what each has taken so far."""

from collections.abc import Mapping

from octavo.core.step import StepPlan
from octavo.core.transfers import Tier

_MEMORY = 0.8  # How much of its weight the past keeps at each new measurement.
_LEAST_BYTES = 8 << 20  # The time for fewer says more about fixed costs than about a tier.
_LATENCY = 0.001  # Of any load.
_SAVING_RATE = 1e9  # Bytes a second. Saving runs beside the steps, so it is not measured.


class _Rate:
    """Seconds for each unit of work, with recent work counting the most."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: int) -> None:
        self._seconds = self._seconds * _MEMORY + seconds
        self._units = self._units * _MEMORY + units

    def time_for(self, units: int) -> float | None:
        """None while too little has been measured."""
        return self._seconds / self._units * units if self._units >= self._least else None


class Costs:
    """The measured speed of computing prompts, and of loading from each tier."""

    def __init__(self, page_size: int) -> None:
        self._computing = _Rate(page_size)
        self._loading = {tier: _Rate(_LEAST_BYTES) for tier in (Tier.HOST, Tier.DISK)}

    def stepped(self, plan: StepPlan, seconds: float) -> None:
        tokens = sum(plan.counts)
        if tokens > 2 * (len(plan.counts) + sum(plan.drafts)):  # Most of it is of prompts.
            self._computing.add(seconds, tokens)

    def loaded(self, sizes: Mapping[Tier, int], seconds: float) -> None:
        """Note a load of so many bytes from each tier."""
        if size := sizes.get(Tier.DISK):
            from_host = self._loading[Tier.HOST].time_for(sizes.get(Tier.HOST, 0)) or 0.0
            self._loading[Tier.DISK].add(max(seconds - from_host, 0.0), size)
        elif size := sizes.get(Tier.HOST):
            self._loading[Tier.HOST].add(seconds, size)

    def computing(self, tokens: int) -> float | None:
        return self._computing.time_for(tokens)

    def should_load(self, tokens: int, sizes: Mapping[Tier, int]) -> bool:
        """Whether to load these bytes in place of computing the tokens. In doubt, yes.

        Each refusal weakens the evidence for it, so a tier that was slow is tried again.
        """
        computing = self.computing(tokens)
        loading = sum(self._loading[tier].time_for(size) or 0.0 for tier, size in sizes.items())
        if computing is None or _LATENCY + loading < computing:
            return True
        for tier in sizes:
            self._loading[tier].add(0.0, 0)
        return False

    def should_save(self, tokens: int, size: int) -> bool:
        """Whether a snapshot of this size is worth moving, given the tokens that it stands for."""
        computing = self.computing(tokens)
        return computing is None or size / _SAVING_RATE < computing
