"""Receiving a trainer's weights.

The server's own process is one member of the trainer's group, and hands each tensor on to every
replica and rank. So no engine ever waits for a trainer, and a lost one costs only its update.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from octavo.core.validation import InvalidValue
from octavo.frontend.client.rollouts import Rollouts
from octavo.frontend.transfer.group import WeightGroup
from octavo.runner.device import resolve_device
from octavo.server.errors import ApiError
from octavo.server.training.bodies import InitInfo, UpdateInfo

_logger = logging.getLogger("octavo")


class Receiver:
    """Takes a trainer's calls one at a time, and gives an update up if the next does not come."""

    def __init__(self, rollouts: Rollouts) -> None:
        self._rollouts = rollouts
        self._options = rollouts.training.options
        self._seconds = self._options.parallel.distributed_timeout_seconds
        self._group: WeightGroup | None = None
        self._turn = asyncio.Lock()
        self._watch: asyncio.Task[None] | None = None

    async def join(self, info: InitInfo) -> None:
        async with self._call():
            self._group = None
            try:
                joining = asyncio.to_thread(self._join, info)
                self._group = await asyncio.wait_for(joining, self._seconds)
            except (RuntimeError, OSError, asyncio.TimeoutError) as error:
                where = f"{info.master_address}:{info.master_port}"
                raise self._lost(f"cannot join the trainer's group at {where}", error) from None

    async def leave(self) -> None:
        async with self._call():
            self._group = None

    async def start(self) -> None:
        async with self._call():
            await self._rollouts.start_update()

    async def receive(self, info: UpdateInfo) -> None:
        async with self._call():
            if self._group is None:
                raise InvalidValue("the server is in no group; call /init_weight_transfer_engine")
            tensors = self._tensors(self._group, info)
            try:
                self._check_started()
                await self._rollouts.load_weights(tensors)
            except Exception:
                await self._rollouts.end_update(is_whole=False)
                await asyncio.to_thread(
                    deque, tensors, 0
                )  # Or the trainer would wait to send them.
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

    def _join(self, info: InitInfo) -> WeightGroup:
        device = resolve_device("cpu" if info.backend == "gloo" else self._options.device.device)
        if info.backend == "nccl" and device.type != "cuda":
            raise InvalidValue("this server has no GPU; send from the CPU, with gloo", "init_info")
        timeout = timedelta(seconds=self._seconds)
        store = TCPStore(info.master_address, info.master_port, timeout=timeout)
        return WeightGroup(store, info.rank_offset, info.world_size, device, self._seconds)

    def _tensors(self, group: WeightGroup, info: UpdateInfo) -> Iterator[tuple[str, Tensor]]:
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            try:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=group.device)
                group.broadcast(tensor)
            except RuntimeError as error:
                self._group = None
                raise self._lost(f"{name} did not arrive", error) from None
            yield name, tensor

    def _lost(self, what: str, error: Exception) -> ApiError:
        cause = str(error).partition("\n")[0] or f"no answer in {self._seconds:g} s"
        message = (
            f"{what} ({cause}); check the trainer, and call /init_weight_transfer_engine again"
        )
        return ApiError(502, message, code="trainer_lost")
