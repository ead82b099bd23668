"""The gauges and counters of each replica, and what routers read of its cache and adapters."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from octavo.core.messages import EngineStats
from octavo.server.metrics.requests import LABELS, RequestMetrics
from octavo.server.service import Service

# A metric's name, the field that it shows, and its help.
_GAUGES = [
    ("num_requests_running", "running", "Sequences that hold pages."),
    ("num_requests_waiting", "waiting", "Sequences in the queue."),
    ("kv_offload_host_bytes", "offload_host_bytes", "Bytes of prefixes in host memory."),
]
_COUNTERS = [
    ("num_preemptions", "preemptions", "Sequences put back in the queue."),
    ("engine_restarts", "restarts", "Engines started in place of one that died."),
    ("spec_decode_num_drafts", "draft_rounds", "Runs of drafts checked."),
    ("spec_decode_num_draft_tokens", "draft_tokens", "Tokens drafted."),
    ("spec_decode_num_accepted_tokens", "accepted_drafts", "Drafts accepted."),
    ("external_prefix_cache_queries", "offload_sought", "Prompt tokens sought in lower tiers."),
    ("external_prefix_cache_hits", "offload_loaded", "Prompt tokens loaded from them."),
    ("kv_offload_skipped_tokens", "offload_skipped", "Found, but faster to compute."),
    ("kv_offload_written_bytes", "offload_written_bytes", "Bytes written to disk."),
    ("kv_offload_dropped_bytes", "offload_dropped_bytes", "Bytes that missed a tier."),
    ("kv_offload_disk_errors", "offload_disk_errors", "Failed writes, and damaged files."),
]
_BY_POSITION = [
    ("spec_decode_num_verified_tokens_per_pos", "drafts_by_position", "Drafts, by position."),
    ("spec_decode_num_accepted_tokens_per_pos", "accepted_by_position", "Those accepted."),
]
_TOKEN_COUNTERS = [
    ("prompt_tokens", "prompt", "Prompt tokens, cached or not."),
    ("prompt_tokens_cached", "cached", "Prompt tokens that were cached."),
    ("prefix_cache_queries", "prompt", "Prompt tokens looked up."),
    ("prefix_cache_hits", "cached", "Prompt tokens found in the cache."),
    ("generation_tokens", "generated", "Tokens generated."),
]


def cache_use(stats: EngineStats) -> float:
    """The share that is held of the pages, or of the recurrent states if that is more."""
    return max(stats.pages_held / max(stats.pages, 1), stats.slots_held / max(stats.slots, 1))


class EngineMetrics:
    """A Prometheus collector that reads the last report of each replica."""

    def __init__(self, service: Service, requests: RequestMetrics) -> None:
        self._service, self._requests = service, requests

    def collect(self) -> Iterator[Metric]:
        labels, reported = self._requests.labels, self._service.llm.streams.engine_stats
        stats = [reported.get(replica, EngineStats()) for replica in range(len(labels))]
        sources: Sequence[object]
        for family, table, sources in (
            (GaugeMetricFamily, _GAUGES, stats),
            (CounterMetricFamily, _COUNTERS, stats),
            (CounterMetricFamily, _TOKEN_COUNTERS, self._requests.tokens),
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
        for name, field, help in _BY_POSITION:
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
