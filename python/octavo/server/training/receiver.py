"""Receiving a trainer's weights.

The server is one `Member` of the trainer's group, and hands each tensor on to every replica and
rank. So no engine ever waits for a trainer, and a lost one costs only its update.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import torch
from torch import Tensor

from octavo.core.validation import InvalidValue
from octavo.frontend.client.rollouts import Rollouts
from octavo.runner.device import resolve_device
from octavo.server.errors import ApiError
from octavo.server.training.bodies import InitInfo, UpdateInfo
from octavo.server.training.member import Join, Member

_logger = logging.getLogger("octavo")


class Receiver:
    """Takes a trainer's calls one at a time, and gives an update up if the next does not come."""

    def __init__(self, rollouts: Rollouts) -> None:
        self._rollouts = rollouts
        self._options = rollouts.training.options
        self._seconds = self._options.parallel.distributed_timeout_seconds
        self._member: Member | None = None  # It outlasts a group, since it takes seconds to start.
        self._has_joined = False
        self._turn = asyncio.Lock()
        self._watch: asyncio.Task[None] | None = None

    async def join(self, info: InitInfo) -> None:
        async with self._call():
            group = await asyncio.to_thread(self._group, info)
            self._has_joined = False
            try:
                if not (self._member and self._member.is_alive):
                    await self._end_member()
                    self._member = await asyncio.to_thread(Member)
                await asyncio.wait_for(asyncio.to_thread(self._member.join, group), self._seconds)
                self._has_joined = True
            except (RuntimeError, OSError, asyncio.TimeoutError) as error:
                await self._end_member()
                where = f"{info.master_address}:{info.master_port}"
                raise self._lost(f"cannot join the trainer's group at {where}", error) from None

    async def leave(self) -> None:
        async with self._call():
            await self._end_member()

    async def start(self) -> None:
        async with self._call():
            await self._rollouts.start_update()

    async def receive(self, info: UpdateInfo) -> None:
        async with self._call():
            if not (self._member and self._has_joined):
                raise InvalidValue("the server is in no group; call /init_weight_transfer_engine")
            tensors = self._tensors(self._member, info)
            try:
                self._check_started()
                await self._rollouts.load_weights(tensors)
            except Exception:
                await self._rollouts.end_update(is_whole=False)
                # Or the trainer would wait to send them.
                await asyncio.to_thread(deque, tensors, 0)
                raise

    async def finish(self) -> None:
        async with self._call():
            self._check_started()
            await self._rollouts.end_update(is_whole=True)

    @asynccontextmanager
    async def _call(self) -> AsyncIterator[None]:
        async with self._turn:
            if self._watch:
                self._watch.cancel()
            try:
                yield
            finally:
                if self._rollouts.is_updating:
                    self._watch = asyncio.create_task(self._give_up_later())

    async def _give_up_later(self) -> None:
        await asyncio.sleep(self._seconds)
        async with self._turn:
            _logger.error("the trainer was silent for %g s, so its update is over", self._seconds)
            await self._rollouts.end_update(is_whole=False)

    def _check_started(self) -> None:
        if not self._rollouts.is_updating:
            raise InvalidValue(
                "no update is open; call /start_weight_update, and again after an error or a "
                f"silence of {self._seconds:g} s (distributed_timeout_seconds)"
            )

    async def _end_member(self) -> None:
        member, self._member = self._member, None
        if member:
            await asyncio.to_thread(member.close)

    def _group(self, info: InitInfo) -> Join:
        device = resolve_device("cpu" if info.backend == "gloo" else self._options.device.device)
        if info.backend == "nccl" and device.type != "cuda":
            raise InvalidValue("this server has no GPU; send from the CPU, with gloo", "init_info")
        address, port = info.master_address, info.master_port
        return Join(address, port, info.rank_offset, info.world_size, str(device), self._seconds)

    def _tensors(self, member: Member, info: UpdateInfo) -> Iterator[tuple[str, Tensor]]:
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            try:
                tensor = member.receive(shape, getattr(torch, dtype))
            except RuntimeError as error:
                self._has_joined = False
                raise self._lost(f"{name} did not arrive", error) from None
            yield name, tensor

    def _lost(self, what: str, error: Exception) -> ApiError:
        cause = str(error).partition("\n")[0] or f"no answer in {self._seconds:g} s"
        message = (
            f"{what} ({cause}); check the trainer, and call /init_weight_transfer_engine again"
        )
        return ApiError(502, message, code="trainer_lost")
