"""Metrics, disconnects and overload, on a server that goes on running."""

import json
import math
import re

import psutil
import pytest

import octavo
from octavo import ops
from tests.server.running import KEY
from tests.waiting import wait_until

ENDLESS = {"prompt": "Hi", "max_tokens": 30000, "ignore_eos": True}
SHORT = {"prompt": list(range(2000, 2040)), "max_tokens": 3, "ignore_eos": True}


def test_what_the_server_says_of_itself(server, client, talker):
    assert [(m.id, m.root) for m in client.models.list()] == [
        ("tiny", str(talker)),
        ("alias", str(talker)),
    ]
    assert client.models.retrieve("alias").max_model_len == 32768
    assert server.json("/version") == {"version": octavo.__version__}
    headers = {"Authorization": f"Bearer {KEY}", "X-Request-Id": "mine-1"}
    response = server.fetch("/v1/completions", SHORT, headers)
    assert response.getheader("X-Request-Id") == "mine-1"
    assert json.loads(response.data)["id"] == "cmpl-mine-1"


def test_metrics_count_what_happened(server):
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 12,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_prefill_kv_computed_tokens_sum": 48,
        "request_max_num_generation_tokens_sum": 6,
        "request_params_max_tokens_sum": 6,
        "request_params_n_sum": 4,
    }
    server.wait_until_idle()
    before = {name: server.metric(name, model_name="tiny", engine="0") for name in expected}
    for _ in range(2):
        server.json("/v1/completions", SHORT | {"n": 2, "cache_salt": "metrics"})
    assert {name: server.metric(name) - before[name] for name in expected} == expected


def test_a_requests_phases_add_up(server):
    names = "queue", "prefill", "decode", "inference"
    names = [*(f"request_{name}_time" for name in names), "e2e_request_latency"]
    server.wait_until_idle()
    before = [server.metric(f"{name}_seconds_sum") for name in names]
    server.json("/v1/completions", SHORT | {"max_tokens": 30})
    spent = [server.metric(f"{n}_seconds_sum") - old for n, old in zip(names, before, strict=True)]
    queue, prefill, decode, inference, whole = spent
    assert min(spent) > 0 and prefill + decode == pytest.approx(inference)
    assert queue + inference < whole


def test_routers_and_dashboards_find_their_series(server):
    start = len(server.log.read_text())  # Another test's scrape may have been refused and logged.
    page = server.metrics_page()

    def bounds(name):
        return [float(le) for le in re.findall(rf'^vllm:{name}_bucket.*le="(.*?)"', page, re.M)]

    assert bounds("request_params_n") == [1, 2, 5, 10, 20, math.inf]
    assert bounds("request_prompt_tokens")[-3:] == [10000, 20000, math.inf]
    assert len(bounds("request_time_per_output_token_seconds")) == 20
    assert server.metric("cache_config_info", block_size="16", engine="0") == 1
    (pages,) = re.findall(r'num_gpu_blocks="(\d+)"', page)
    assert f"cache: {int(pages) * 16:,} tokens" in server.log.read_text()
    assert "octavo:" not in page and "GET /metrics" not in server.log.read_text()[start:]


def test_the_log_begins_with_what_is_loaded(server, talker, reference):
    log = server.log.read_text()
    assert f"model: {talker}, float32, up to 32,768 tokens" in log
    assert re.search(rf"device: .* CPU with \d+ threads?, {ops.cpu_level()} kernels", log)
    (mebibytes,) = re.findall(r"memory: (\S+) MiB of weights and .* of cache", log)
    floats = reference.num_parameters() + 32768 * 16  # With the rotary table.
    assert float(mebibytes) == pytest.approx(floats * 4 / 2**20, rel=0.01)


def test_process_metrics_include_the_engine(server):
    def totals():
        both = psutil.Process(server.process.pid), server.engine
        return sum(sum(p.cpu_times()[:2]) for p in both), sum(p.memory_info().rss for p in both)

    seconds, resident = totals()
    metrics = dict(re.findall(r"^process_(\w+) (.*)", server.fetch("/metrics").data.decode(), re.M))
    assert float(metrics["cpu_seconds_total"]) > seconds - 0.01
    assert float(metrics["resident_memory_bytes"]) == pytest.approx(resident, rel=0.1)


def test_the_log_has_statistics_and_no_prompt(server):
    start = len(server.log.read_text())
    server.json("/v1/completions", {"prompt": "confidential"})
    wait_until(lambda: "tokens/s, running" in server.log.read_text()[start:])
    assert "confidential" not in server.log.read_text()


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_pages(server, stream):
    before = {
        r: server.metric("request_success_total", finished_reason=r) for r in ("abort", "length")
    }
    connection = server.send("/v1/completions", ENDLESS | {"n": 2, "stream": stream})
    wait_until(lambda: server.metric("num_requests_running") == 2)
    assert server.metric("kv_cache_usage_perc") > 0
    connection.close()
    server.wait_until_idle()
    after = {r: server.metric("request_success_total", finished_reason=r) for r in before}
    assert after == before | {"abort": before["abort"] + 2}
    assert "Traceback" not in server.log.read_text()


def test_a_full_queue_says_when_to_come_back(server):
    connection = server.send("/v1/completions", ENDLESS | {"prompt": ["Hi"] * 8, "n": 8})
    wait_until(lambda: server.metric("num_requests_running") == 64)
    response = server.fetch("/v1/completions", SHORT)
    assert (response.status, response.getheader("Retry-After")) == (429, "1")
    assert server.fetch("/health").status == 200
    connection.close()
    server.wait_until_idle()
    server.json("/v1/completions", SHORT)
    assert server.fetch("/v1/completions", SHORT | {"prompt": ["Hi"] * 9, "n": 8}).status == 400


def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(server):
    # About 10 MB of events, which is more than the sockets hold.
    body = {"prompt": [5] * 300, "echo": True, "logprobs": 20, "n": 8, "max_tokens": 20}
    body |= {"prompt": [body["prompt"]] * 6, "stream": True, "ignore_eos": True}
    done = server.metric("e2e_request_latency_seconds_count") + 6
    connection = server.send("/v1/completions", body)
    wait_until(lambda: server.metric("e2e_request_latency_seconds_count") == done)
    server.json("/v1/completions", SHORT)
    *events, _, _ = connection.getresponse().read().split(b"\n\n")
    choices = [json.loads(event[6:])["choices"][0] for event in events]
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 48 * 320
