"""Prometheus's `process_*` metrics, for the server together with its engines and ranks."""

import time
from collections.abc import Iterator
from contextlib import suppress

import psutil
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_SEARCH_SECONDS = 5.0  # Finding the descendants means reading every process of the machine.


class ProcessTree:
    """A Prometheus collector that sums over this process and all its descendants."""

    def __init__(self) -> None:
        self._root = psutil.Process()
        self._seconds = 0.0
        self._find_descendants()

    def collect(self) -> Iterator[Metric]:
        if time.monotonic() - self._found_at > _SEARCH_SECONDS:
            self._find_descendants()
        root = self._root
        seconds = resident = virtual = files = 0.0
        for process in root, *self._descendants:
            with suppress(psutil.Error), process.oneshot():  # It may have just ended.
                times, memory = process.cpu_times(), process.memory_info()
                seconds += times.user + times.system + times.children_user + times.children_system
                resident += memory.rss
                virtual += memory.vms
                files += process.num_fds()
        # A process that ends between two readings is missed once, and a counter must not fall.
        self._seconds = max(self._seconds, seconds)
        yield CounterMetricFamily("process_cpu_seconds", "User and system time.", self._seconds)
        for name, help, value in [
            ("resident_memory_bytes", "Resident memory.", resident),
            ("virtual_memory_bytes", "Virtual memory.", virtual),
            ("open_fds", "Open file descriptors.", files),
            ("max_fds", "The server's limit on them.", root.rlimit(psutil.RLIMIT_NOFILE)[0]),
            ("start_time_seconds", "The server's start, since the Unix epoch.", root.create_time()),
        ]:
            yield GaugeMetricFamily(f"process_{name}", help, value)

    def _find_descendants(self) -> None:
        self._descendants, self._found_at = self._root.children(recursive=True), time.monotonic()
