"""Pausing an `AsyncLLM`'s engines, replacing their weights and putting them to sleep."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Literal

from octavo.core.lifecycle import Pause, Resume
from octavo.core.validation import InvalidValue, checked
from octavo.frontend.client.streams import Streams
from octavo.frontend.training import Tag, Training, Weights

PauseMode = Literal["abort", "wait", "keep"]
"""What a pause does with the requests that have begun: ends them, waits for them, or holds them."""

_POLL_SECONDS = 0.01
_PAUSED, _REPLACED = "it was paused or asleep", "its weights were replaced"


class Rollouts:
    """Runs a trainer's calls one at a time. The engines go on whenever no call keeps them still."""

    def __init__(self, streams: Streams, training: Training) -> None:
        self._streams, self._run, self.training = streams, streams.controls.run, training
        self._turn = asyncio.Lock()
        self.paused = False

    async def pause(self, mode: PauseMode) -> None:
        async with self._still(checked("mode", mode, PauseMode)):
            self.paused = True

    async def resume(self) -> None:
        async with self._turn:
            self.training.check_awake()
            self.paused = False
            await self._go_on()
            if refusal := self._streams.refusal:
                raise InvalidValue(refusal)

    async def load_weights(self, weights: Weights) -> None:
        loads = self.training.loads(weights)
        async with self._still("wait"):
            while load := await asyncio.to_thread(next, loads, None):
                self._streams.restart_barriers.add(_REPLACED)
                await self._run(load)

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
    async def _still(self, mode: PauseMode) -> AsyncIterator[None]:
        """Stop the engines for a while. If they are stopped already, what they hold stays held."""
        async with self._turn:
            try:
                is_running = not (self.paused or self.training.asleep or self._streams.refusal)
                self._streams.restart_barriers.add(_PAUSED)
                if mode == "abort":
                    self._streams.abort_all()
                drains = mode == "wait" and is_running
                while not await self._run(Pause(drains)) and drains:
                    await asyncio.sleep(_POLL_SECONDS)
                yield
            finally:
                await asyncio.shield(self._go_on())

    async def _go_on(self) -> None:
        """Resume if nothing speaks against it. Otherwise new requests wait, or are told why not."""
        try:
            self.training.check_awake()
            if not (self.paused or self.training.asleep):
                await self._run(Resume())
                self._streams.restart_barriers.discard(_PAUSED)
            self._streams.refusal = None
        except InvalidValue as error:
            self._streams.refusal = str(error)
