"""The prefix cache on disk, behind a server."""

import pytest

from tests.runner.offload.test_tiers import HIT, PROMPTS
from tests.server.running import KEY, Server
from tests.waiting import wait_until


@pytest.mark.extended
def test_a_killed_servers_prefixes_serve_replicas_but_no_other_key(tmp_path, tiny_llama):
    flags = tiny_llama, "--skip-tokenizer-init", "--kv-offloading-dir", tmp_path

    def hit(server, key):
        answer = server.client.with_options(api_key=key).completions.create(
            model=str(tiny_llama), prompt=PROMPTS[0]["prompt_token_ids"], max_tokens=1
        )
        return answer.usage.prompt_tokens_details.cached_tokens

    with Server(tmp_path / "log", *flags, "--api-key", KEY) as server:
        assert hit(server, KEY) == 0
        wait_until(lambda: len(list(tmp_path.glob("octavo-prefixes/*/*/*.0"))) == 4)
    keys = "--api-key", "new", KEY
    with Server(tmp_path / "log", *flags, *keys, "--data-parallel-size", 2) as server:
        assert [hit(server, KEY), hit(server, "new")] == [HIT, 0]
        assert server.metric("external_prefix_cache_hits_total") == HIT
