import psutil
import pytest

from octavo import LLM
from octavo.runner.memory.host import free_host_memory
from tests import tiny


@pytest.mark.parametrize(
    ("listing", "folder", "limit_file", "statistic"),
    [
        ("0::/pod/box", "pod", "memory.max", "anon"),
        ("0::/", "", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_counts(tmp_path, listing, folder, limit_file, statistic):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(listing + "\n")
    group = tmp_path / "sys/fs/cgroup" / folder
    group.mkdir(parents=True)
    (group / "memory.stat").write_text(f"file 900\n{statistic} 300\n")
    (group / limit_file).write_text("1000\n")
    assert free_host_memory(tmp_path) == 700
    (group / limit_file).write_text("max\n")
    assert free_host_memory(tmp_path) > 1000


def test_the_cache_is_touched_as_it_is_used_and_closing_frees_the_weights(tiny_llama):
    def resident():
        return psutil.Process().memory_info().rss >> 20

    shape = {"hidden_size": 1026, "intermediate_size": 8192, "num_hidden_layers": 4}  # 194 MiB
    options = {"load_format": "dummy", "hf_overrides": shape, "kv_cache_memory_bytes": 2 << 30}
    before = resident()
    with LLM(tiny_llama, skip_tokenizer_init=True, **options) as llm:
        tiny.generate(llm, {"prompt_token_ids": [1, 2, 3]})
        loaded = resident()
    assert loaded - before < 500
    assert loaded - resident() > 190
    with pytest.raises(RuntimeError, match="closed"):
        tiny.generate(llm, {"prompt_token_ids": [1]})
