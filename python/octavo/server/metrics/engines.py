"""The gauges and counters of each replica, and what routers read of its cache and adapters."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from octavo.core.messages import EngineStats
from octavo.frontend.metrics import BY_POSITION, COUNTERS, GAUGES, TOKEN_COUNTERS, cache_use
from octavo.server.metrics.requests import LABELS, RequestMetrics
from octavo.server.service import Service


class EngineMetrics:
    """A Prometheus collector that reads the last report of each replica."""

    def __init__(self, service: Service, requests: RequestMetrics) -> None:
        self._service, self._requests = service, requests

    def collect(self) -> Iterator[Metric]:
        labels, reported = self._requests.labels, self._service.llm.streams.engine_stats
        stats = [reported.get(replica, EngineStats()) for replica in range(len(labels))]
        sources: Sequence[object]
        for family, table, sources in (
            (GaugeMetricFamily, GAUGES, stats),
            (CounterMetricFamily, COUNTERS, stats),
            (CounterMetricFamily, TOKEN_COUNTERS, self._requests.tokens),
        ):
            for name, field, help in table:
                metric = family(f"vllm:{name}", help, labels=LABELS)
                for own, source in zip(labels, sources, strict=True):
                    metric.add_metric(own, getattr(source, field))
                yield metric
        usage = GaugeMetricFamily("vllm:kv_cache_usage_perc", "The share held.", labels=LABELS)
        for own, source in zip(labels, stats, strict=True):
            usage.add_metric(own, cache_use(source))
        yield from self._by_position(stats)
        yield from (usage, self._successes(), self._cache_config())
        if self._service.llm.requests.limits.lora_slots:
            yield self._adapters()

    def _by_position(self, stats: list[EngineStats]) -> Iterator[Metric]:
        for name, field, help in BY_POSITION:
            metric = CounterMetricFamily(f"vllm:{name}", help, labels=[*LABELS, "position"])
            for own, source in zip(self._requests.labels, stats, strict=True):
                for position, count in enumerate(getattr(source, field)):
                    metric.add_metric([*own, str(position)], count)
            yield metric

    def _successes(self) -> Metric:
        names = [*LABELS, "finished_reason"]
        metric = CounterMetricFamily("vllm:request_success", "Finished samples.", labels=names)
        for own, finished in zip(self._requests.labels, self._requests.finished, strict=True):
            for reason in "stop", "length", "abort":
                metric.add_metric([*own, reason], finished[reason])
        return metric

    def _cache_config(self) -> Metric:
        options, limits = self._service.llm.options.cache, self._service.llm.requests.limits
        settings = {
            "block_size": limits.page_size,
            "num_gpu_blocks": limits.pages,
            "cache_dtype": options.kv_cache_dtype,
            "enable_prefix_caching": options.enable_prefix_caching,
            "gpu_memory_utilization": options.gpu_memory_utilization,
        }
        metric = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV cache, in the labels.", labels=[*settings, "engine"]
        )
        for _, engine in self._requests.labels:
            metric.add_metric([*map(str, settings.values()), engine], 1)
        return metric

    def _adapters(self) -> Metric:
        llm = self._service.llm
        in_use = {
            (r.adapter.digest, begun) for r, begun in llm.streams.open_requests() if r.adapter
        }

        def names(begun: bool) -> str:
            served = self._service.adapters.items()
            return ",".join(name for name, adapter in served if (adapter.digest, begun) in in_use)

        metric = GaugeMetricFamily(
            "vllm:lora_requests_info",
            "The adapters of open requests, in the labels. The value is the time.",
            labels=["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
        )
        slots = str(llm.requests.limits.lora_slots)
        metric.add_metric([slots, names(begun=True), names(begun=False)], time.time())
        return metric
