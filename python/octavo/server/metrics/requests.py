"""The metrics that come from watching requests: their tokens, their ends and their latencies."""

import collections
import time

from prometheus_client import CollectorRegistry, Histogram

from octavo.core.messages import Request
from octavo.core.outputs import RequestOutput
from octavo.frontend.client.streams import Timeline
from octavo.frontend.metrics import Tokens
from octavo.server.service import Service

LABELS = ["model_name", "engine"]

# A dashboard adds up the buckets of many servers, so the bounds must be exactly vLLM's.
_FIRST_TOKEN = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5]
_FIRST_TOKEN += [10, 20, 40, 80, 160, 640, 2560]
_NEXT_TOKEN = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5]
_NEXT_TOKEN += [10, 20, 40, 80]
_PHASE = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960]
_PHASE += [1920, 7680]
_ONE_TWO_FIVE = [digit * 10**power for power in range(10) for digit in (1, 2, 5)]


class RequestMetrics:
    """The `Observer` of a server's requests. Each of its lists has an item for each replica."""

    def __init__(self, service: Service) -> None:
        replicas = range(service.llm.options.parallel.engines)
        self.labels = [[service.names[0], str(replica)] for replica in replicas]
        self.tokens = [Tokens() for _ in replicas]
        self.finished = [collections.Counter[str | None]() for _ in replicas]
        self.histograms = CollectorRegistry()
        self.changed = False
        """Set by each change to `histograms`, for their reader to clear."""
        lengths = [n for n in _ONE_TWO_FIVE if n <= service.llm.requests.limits.max_length]
        self._series: dict[str, list[Histogram]] = {}
        for name, buckets, help in [
            ("time_to_first_token_seconds", _FIRST_TOKEN, "Arrival to first token."),
            ("inter_token_latency_seconds", _NEXT_TOKEN, "Between a sample's steps."),
            ("request_time_per_output_token_seconds", _NEXT_TOKEN, "A request's mean of that."),
            ("e2e_request_latency_seconds", _PHASE, "Arrival to last token."),
            ("request_queue_time_seconds", _PHASE, "Joining the queue to first step."),
            ("request_prefill_time_seconds", _PHASE, "First step to first token."),
            ("request_decode_time_seconds", _PHASE, "First token to last."),
            ("request_inference_time_seconds", _PHASE, "First step to last token."),
            ("request_prompt_tokens", lengths, "Tokens in a prompt."),
            ("request_prefill_kv_computed_tokens", lengths, "Those that were not cached."),
            ("request_generation_tokens", lengths, "Tokens generated for a request."),
            ("request_max_num_generation_tokens", lengths, "Tokens of its longest sample."),
            ("request_params_max_tokens", lengths, "A request's max_tokens."),
            ("request_params_n", _ONE_TWO_FIVE[:5], "A request's n."),
        ]:
            family = Histogram(
                f"vllm:{name}", help, LABELS, registry=self.histograms, buckets=buckets
            )
            self._series[name] = [family.labels(*labels) for labels in self.labels]

    def prompt_done(self, timeline: Timeline, tokens: int, cached: int) -> None:
        self.tokens[timeline.replica].prompt += tokens
        self.tokens[timeline.replica].cached += cached
        self._observe(timeline, time_to_first_token_seconds=time.monotonic() - timeline.arrival)

    def generated(self, timeline: Timeline, tokens: int, seconds_since_last: float | None) -> None:
        self.tokens[timeline.replica].generated += tokens
        if seconds_since_last is not None:
            self._observe(timeline, inter_token_latency_seconds=seconds_since_last)

    def request_done(
        self, timeline: Timeline, request: Request, output: RequestOutput, tokens: int
    ) -> None:
        now, longest = time.monotonic(), max(len(sample.token_ids) for sample in output.outputs)
        self.finished[timeline.replica].update(sample.finish_reason for sample in output.outputs)
        self._observe(
            timeline,
            e2e_request_latency_seconds=now - timeline.arrival,
            request_prompt_tokens=len(request.prompt),
            request_generation_tokens=tokens,
            request_max_num_generation_tokens=longest,
            request_params_max_tokens=request.max_tokens,
            request_params_n=len(output.outputs),
        )
        if timeline.started is None or timeline.first_token is None:  # It was aborted before.
            return
        decoding = now - timeline.first_token
        self._observe(
            timeline,
            request_queue_time_seconds=timeline.started - timeline.sent,
            request_prefill_time_seconds=timeline.first_token - timeline.started,
            request_decode_time_seconds=decoding,
            request_inference_time_seconds=now - timeline.started,
            request_time_per_output_token_seconds=decoding / (longest - 1) if longest > 1 else 0,
            request_prefill_kv_computed_tokens=len(request.prompt) - output.num_cached_tokens,
        )

    def _observe(self, timeline: Timeline, **values: float) -> None:
        self.changed = True
        for name, value in values.items():
            self._series[name][timeline.replica].observe(value)
