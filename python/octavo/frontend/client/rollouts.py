"""Pausing an `AsyncLLM`'s engines, replacing their weights and putting them to sleep."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Literal

from octavo.core.lifecycle import Pause, Resume
from octavo.core.messages import ResetPrefixCache
from octavo.core.validation import InvalidValue, checked
from octavo.frontend.client.streams import Streams
from octavo.frontend.training import Tag, Training, Weights

PauseMode = Literal["abort", "wait", "keep"]
"""What a pause does with the requests that have begun: ends them, waits for them, or holds them."""

_POLL_SECONDS = 0.01
_PAUSED, _REPLACED = "it was paused or asleep", "its weights were replaced"
_REFUSING = "generation is paused; try again once it has been resumed"
_TORN = "an update broke off, so only some of the weights are new; send them all again"


class Rollouts:
    """Runs a trainer's calls one at a time. The engines go on whenever no call keeps them still."""

    def __init__(self, streams: Streams, training: Training) -> None:
        self._streams, self._run, self.training = streams, streams.controls.run, training
        self._turn = asyncio.Lock()
        self.paused = self._refuses = False
        self.is_updating = False
        """Whether an update is open, which may take any number of `load_weights`."""
        self._is_partial = False  # Whether an update that is not over has changed a weight.

    async def pause(self, mode: PauseMode, clear_cache: bool, refuses: bool = False) -> None:
        """Stop until `resume`. New requests wait, unless the pause `refuses` them."""
        checked("clear_cache", clear_cache, bool)
        async with self._still(checked("mode", mode, PauseMode), _REFUSING if refuses else None):
            self.paused, self._refuses = True, refuses
            if clear_cache:
                await self._run(ResetPrefixCache(True))

    async def resume(self) -> None:
        async with self._turn:
            self.training.check_awake()
            self.paused = self._refuses = False
            if obstacle := await self._go_on():
                raise InvalidValue(obstacle)

    async def start_update(self) -> None:
        """Let running requests end, unless they are paused, and hold others until `end_update`."""
        self.training.check_replaceable()
        async with self._still("wait"):
            self.is_updating = True

    async def end_update(self, is_whole: bool) -> None:
        """Go on. If it changed weights and is not whole, requests are refused until one is."""
        async with self._turn:
            self.is_updating = False
            self._is_partial &= not is_whole
            obstacle = await self._go_on()
            if obstacle and is_whole and not self.training.asleep:
                raise InvalidValue(obstacle)

    async def load_weights(self, weights: Weights) -> None:
        loads, barriers = self.training.loads(weights), self._streams.restart_barriers
        async with self._still("wait"):
            while load := await asyncio.to_thread(next, loads, None):
                was_replaced, was_partial = _REPLACED in barriers, self._is_partial
                barriers.add(_REPLACED)
                self._is_partial = True
                try:
                    await self._run(load)
                except InvalidValue:
                    if len(load.tensors) == 1:  # The tensor to blame has changed nothing.
                        self._is_partial = was_partial
                        if not was_replaced:
                            barriers.discard(_REPLACED)
                    raise
            self._is_partial &= self.is_updating

    async def sleep(self, level: int, mode: PauseMode) -> None:
        operation = self.training.sleep(level)
        async with self._still(checked("mode", mode, PauseMode)):
            self.training.note_sleep(operation)
            if operation:
                await self._run(operation)

    async def wake_up(self, tags: Sequence[Tag] | None) -> None:
        async with self._turn:
            operation, left = self.training.wake_up(tags)
            await self._run(operation)
            self.training.asleep = left
            await self._go_on()

    @asynccontextmanager
    async def _still(self, mode: PauseMode, refusal: str | None = None) -> AsyncIterator[None]:
        """Stop the engines for a while. If they are stopped already, what they hold stays held."""
        async with self._turn:
            try:
                is_running = not (self._is_held or self._streams.refusal)
                self._streams.refusal = self._streams.refusal or refusal
                self._streams.restart_barriers.add(_PAUSED)
                if mode == "abort":
                    self._streams.abort_all()
                drains = mode == "wait" and is_running
                while not await self._run(Pause(drains)) and drains:
                    await asyncio.sleep(_POLL_SECONDS)
                yield
            finally:
                await asyncio.shield(self._go_on())

    @property
    def _is_held(self) -> bool:
        return self.paused or self.is_updating or bool(self.training.asleep)

    async def _go_on(self) -> str | None:
        """Resume if nothing speaks against it. Otherwise new requests wait, or are told why not.

        Returns what the trainer must mend first, if anything.
        """
        obstacle = None
        try:
            self.training.check_awake()
            if self._is_partial and not self.is_updating:
                if not self._is_held:  # Nobody has asked for these to wait, perhaps for ever.
                    self._streams.abort_all()
                raise InvalidValue(_TORN)
            if not self._is_held:
                await self._run(Resume())
                self._streams.restart_barriers.discard(_PAUSED)
        except InvalidValue as error:
            obstacle = str(error)
        self._streams.refusal = obstacle or (_REFUSING if self._refuses else None)
        return obstacle
