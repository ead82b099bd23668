"""vLLM's gauges and counters: the tables of `/metrics`, and the results of `LLM.get_metrics`."""

from dataclasses import dataclass

from octavo.core.messages import EngineStats
from octavo.core.outputs import RequestOutput

# A metric's name, the field that it shows, and its help.
GAUGES = [
    ("num_requests_running", "running", "Sequences that hold pages."),
    ("num_requests_waiting", "waiting", "Sequences in the queue."),
    ("kv_offload_host_bytes", "offload_host_bytes", "Bytes of prefixes in host memory."),
]
COUNTERS = [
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
BY_POSITION = [
    ("spec_decode_num_verified_tokens_per_pos", "drafts_by_position", "Drafts, by position."),
    ("spec_decode_num_accepted_tokens_per_pos", "accepted_by_position", "Those accepted."),
]
TOKEN_COUNTERS = [
    ("prompt_tokens", "prompt", "Prompt tokens, cached or not."),
    ("prompt_tokens_cached", "cached", "Prompt tokens that were cached."),
    ("prefix_cache_queries", "prompt", "Prompt tokens looked up."),
    ("prefix_cache_hits", "cached", "Prompt tokens found in the cache."),
    ("generation_tokens", "generated", "Tokens generated."),
]


@dataclass
class Tokens:
    """Totals of tokens."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(
            self.prompt + other.prompt, self.cached + other.cached, self.generated + other.generated
        )

    def count(self, output: RequestOutput) -> None:
        """Add the tokens of a request that has ended."""
        self.prompt += len(output.prompt_token_ids)
        self.cached += output.num_cached_tokens
        self.generated += output.metrics.num_generation_tokens if output.metrics else 0


@dataclass
class Metric:
    """One series. A counter's name lacks the `_total` that it has in `/metrics`."""

    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    """A total since the start."""

    value: int


@dataclass
class Gauge(Metric):
    """A figure of this moment."""

    value: float


@dataclass
class Vector(Metric):
    """A total for each position of a draft."""

    values: list[int]


@dataclass
class Histogram(Metric):
    """Only the server keeps these. Scripts import the class to tell the kinds apart."""

    count: int
    sum: float
    buckets: dict[str, int]


def snapshot(model: str, stats: EngineStats, tokens: Tokens) -> list[Metric]:
    """The series of one engine."""
    labels = {"model_name": model, "engine": "0"}
    metrics: list[Metric] = [Gauge("vllm:kv_cache_usage_perc", labels, cache_use(stats))]
    for kind, table, source in (
        (Gauge, GAUGES, stats),
        (Counter, COUNTERS, stats),
        (Counter, TOKEN_COUNTERS, tokens),
    ):
        metrics += (
            kind(f"vllm:{name}", labels, getattr(source, field)) for name, field, _ in table
        )
    for name, field, _ in BY_POSITION:
        metrics.append(Vector(f"vllm:{name}", labels, list(getattr(stats, field))))
    return metrics


def cache_use(stats: EngineStats) -> float:
    """The share that is held of the pages, or of the recurrent states if that is more."""
    return max(stats.pages_held / max(stats.pages, 1), stats.slots_held / max(stats.slots, 1))
