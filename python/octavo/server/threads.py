"""Thread pools that keep slow work off the event loop."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_TIME_SLICE_SECONDS = 0.05


class ThreadPool(ThreadPoolExecutor):
    """Threads for one kind of work that must not hold up the event loop, or another kind."""

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.submit(work, *arguments))

    async def collect(self, results: Iterator[T]) -> list[T]:
        """Run a generator in time slices, between the pool's other work. Cancelling ends it."""
        collected: list[T] = []

        def run_one_slice() -> bool:
            end = time.monotonic() + _TIME_SLICE_SECONDS
            for result in results:
                collected.append(result)
                if time.monotonic() > end:
                    return True
            return False

        while await self.run(run_one_slice):
            pass
        return collected
