"""All the server's metrics, as a page for Prometheus and as a line of the log."""

import asyncio
import logging
import time

from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest

from octavo.frontend.metrics import Tokens, cache_use
from octavo.server.metrics.engines import EngineMetrics
from octavo.server.metrics.processes import ProcessTree
from octavo.server.metrics.requests import RequestMetrics
from octavo.server.service import Service

_HISTOGRAM_SECONDS = 1.0

_logger = logging.getLogger("octavo")


class Metrics:
    """The server's metrics. Requests are observed as they run, and the engines' load on demand.

    A router asks many times a second, and reads only gauges. Histograms are most of the page, so
    their text is written only if they have changed, and under load only once a second.
    """

    def __init__(self, service: Service) -> None:
        disable_created_metrics()
        self._streams = service.llm.streams
        self._streams.observer = self._requests = RequestMetrics(service)
        self._current = CollectorRegistry()
        self._current.register(EngineMetrics(service, self._requests))
        self._current.register(ProcessTree())
        self._write_histograms()

    def page(self) -> bytes:
        if self._requests.changed:
            stats, age = self._streams.stats, time.monotonic() - self._written_at
            if age > _HISTOGRAM_SECONDS or not (stats.running or stats.waiting):
                self._write_histograms()
        return generate_latest(self._current) + self._histograms

    async def log_every(self, seconds: float) -> None:
        """Log a line for each interval in which something happened."""
        while True:
            before = self._tokens()
            await asyncio.sleep(seconds)
            now, stats = self._tokens(), self._streams.stats
            if now != before or stats.running or stats.waiting:
                _logger.info(
                    f"prompt {(now.prompt - before.prompt) / seconds:.1f} tokens/s, "
                    f"generation {(now.generated - before.generated) / seconds:.1f} tokens/s, "
                    f"running {stats.running}, waiting {stats.waiting}, "
                    f"KV cache {cache_use(stats):.1%}, "
                    f"prefix hits {now.cached / max(now.prompt, 1):.1%}, "
                    f"preemptions {stats.preemptions}"
                )

    def _write_histograms(self) -> None:
        self._requests.changed, self._written_at = False, time.monotonic()
        self._histograms = generate_latest(self._requests.histograms)

    def _tokens(self) -> Tokens:
        return sum(self._requests.tokens, Tokens())
