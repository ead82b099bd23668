"""Prometheus metrics under vLLM's names, and the periodic line of statistics."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from octavo.core.messages import EngineStats
from octavo.core.outputs import RequestOutput
from octavo.frontend.client.streams import Streams
from octavo.server.process_metrics import ProcessTree

_SECONDS = [float(f"{m}e{e}") for e in range(-3, 3) for m in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [m * 10**e for e in range(6) for m in (1, 2, 5)]

_logger = logging.getLogger("octavo")


@dataclass
class _Tokens:
    prompt: int = 0
    cached: int = 0
    generated: int = 0


class Metrics:
    """The server's metrics. Requests are observed as they run, and the engine's load on demand."""

    def __init__(self, streams: Streams, model_name: str) -> None:
        self._streams = streams
        self._model_name = model_name
        self._tokens = _Tokens()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.registry.register(ProcessTree())

        def histogram(name: str, help: str) -> Histogram:
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            return Histogram(
                f"octavo:{name}", help, ["model_name"], registry=self.registry, buckets=buckets
            ).labels(model_name)

        self._first_token = histogram("time_to_first_token_seconds", "Arrival to first token.")
        self._between = histogram("inter_token_latency_seconds", "Between a sample's tokens.")
        self._end_to_end = histogram("e2e_request_latency_seconds", "Arrival to last token.")
        self._prompt_size = histogram("request_prompt_tokens", "Tokens in a prompt.")
        self._output_size = histogram("request_generation_tokens", "Tokens generated for one.")
        self._finished = Counter(
            "octavo:request_success",
            "Finished samples.",
            ["model_name", "finished_reason"],
            registry=self.registry,
        )
        for reason in "stop", "length", "abort":
            self._finished.labels(model_name, reason)
        streams.observer = self

    def prompt_done(self, tokens: int, cached: int, seconds: float) -> None:
        self._tokens.prompt += tokens
        self._tokens.cached += cached
        self._first_token.observe(seconds)

    def generated(self, tokens: int, seconds_since_last: float | None) -> None:
        self._tokens.generated += tokens
        if seconds_since_last is not None:
            self._between.observe(seconds_since_last)

    def request_done(self, output: RequestOutput, tokens: int, seconds: float) -> None:
        self._end_to_end.observe(seconds)
        self._prompt_size.observe(len(output.prompt_token_ids))
        self._output_size.observe(tokens)
        for sample in output.outputs:
            self._finished.labels(self._model_name, sample.finish_reason).inc()

    def collect(self) -> Iterator[Metric]:
        stats, tokens = self._streams.stats, self._tokens
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for family, name, help, value in [
            (gauge, "num_requests_running", "Sequences that hold pages.", stats.running),
            (gauge, "num_requests_waiting", "Sequences in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of the cache held.", self._cache_use()),
            (counter, "num_preemptions", "Sequences put back in the queue.", stats.preemptions),
            (counter, "prefix_cache_queries", "Prompt tokens looked up.", tokens.prompt),
            (counter, "prefix_cache_hits", "Prompt tokens found in the cache.", tokens.cached),
            (counter, "prompt_tokens", "Prompt tokens, cached or not.", tokens.prompt),
            (counter, "generation_tokens", "Tokens generated.", tokens.generated),
            (counter, "spec_decode_num_drafts", "Runs of drafts checked.", stats.draft_rounds),
            (counter, "spec_decode_num_draft_tokens", "Tokens drafted.", stats.draft_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Drafts accepted.", stats.accepted_drafts),
            *_offloading(stats),
        ]:
            metric = family(f"octavo:{name}", help, labels=["model_name"])
            metric.add_metric([self._model_name], value)
            yield metric

    async def log_every(self, seconds: float) -> None:
        """Log a line for each interval in which something happened."""
        while True:
            before = replace(self._tokens)
            await asyncio.sleep(seconds)
            now, stats = self._tokens, self._streams.stats
            if now != before or stats.running or stats.waiting:
                _logger.info(
                    f"prompt {(now.prompt - before.prompt) / seconds:.1f} tokens/s, "
                    f"generation {(now.generated - before.generated) / seconds:.1f} tokens/s, "
                    f"running {stats.running}, waiting {stats.waiting}, "
                    f"KV cache {self._cache_use():.1%}, "
                    f"prefix hits {now.cached / max(now.prompt, 1):.1%}, "
                    f"preemptions {stats.preemptions}"
                )

    def _cache_use(self) -> float:
        stats = self._streams.stats
        return max(stats.pages_held / max(stats.pages, 1), stats.slots_held / max(stats.slots, 1))


def _offloading(stats: EngineStats) -> list[tuple[Any, str, str, int]]:
    """The figures of the prefix cache in host memory and on disk."""
    counters = [
        ("external_prefix_cache_queries", "Prompt tokens sought there.", stats.offload_sought),
        ("external_prefix_cache_hits", "Prompt tokens loaded.", stats.offload_loaded),
        ("kv_offload_skipped_tokens", "Found, but faster to compute.", stats.offload_skipped),
        ("kv_offload_written_bytes", "Bytes written to disk.", stats.offload_written_bytes),
        ("kv_offload_dropped_bytes", "Bytes that missed a tier.", stats.offload_dropped_bytes),
        ("kv_offload_disk_errors", "Failed writes, and damaged files.", stats.offload_disk_errors),
    ]
    held = "kv_offload_host_bytes", "Bytes of prefixes in host memory.", stats.offload_host_bytes
    return [(GaugeMetricFamily, *held), *((CounterMetricFamily, *each) for each in counters)]
