import time

from vllm import LLM, SamplingParams

llm = LLM(model="facebook/opt-125m", enable_prefix_caching=True, disable_log_stats=False)
table, params = "| name | age |\n" * 8, SamplingParams(max_tokens=3, ignore_eos=True)
began, ticks = time.time(), time.monotonic()
first, second = (llm.generate(table + question, params)[0] for question in ("Who?", "When?"))
assert first.num_cached_tokens == 0 < second.num_cached_tokens

metrics = second.metrics
assert began <= metrics.arrival_time <= time.time()
assert ticks < metrics.queued_ts < metrics.scheduled_ts < metrics.first_token_ts
assert metrics.first_token_ts < metrics.last_token_ts <= time.monotonic()
assert metrics.first_token_latency > 0 and metrics.num_generation_tokens == 3
assert llm.llm_engine.reset_prefix_cache()
assert llm.generate(table, params)[0].num_cached_tokens == 0
