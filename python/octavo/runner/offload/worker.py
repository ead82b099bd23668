"""A thread that runs tasks in order."""

import logging
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

import torch

from octavo.runner.device import working_on

_Tasks = SimpleQueue[Callable[[], None] | None]

_logger = logging.getLogger("octavo")


class Worker:
    """Unlike a thread pool, it takes tasks while the interpreter exits, and a task that hangs on a
    disk does not keep the process alive. Its thread ends when it is freed.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self._tasks = tasks = _Tasks()
        threading.Thread(target=_run, args=(tasks, device), name=name, daemon=True).start()
        weakref.finalize(self, tasks.put, None).atexit = False

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)


def _run(tasks: _Tasks, device: torch.device) -> None:
    with working_on(device):
        for task in iter(tasks.get, None):
            try:
                task()
            except Exception:
                _logger.exception("moving the prefix cache failed")
            del task  # It may hold a cache's memory.
