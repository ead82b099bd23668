"""An engine within the ranks of torchrun."""

import os
import subprocess
import sys

import pytest

from octavo import LLM, AsyncLLM
from tests.training import torchrun_rank
from tests.training.models import SMALL, answers

EXTERNAL = {"distributed_executor_backend": "external_launcher"}


@pytest.mark.parametrize(
    "world", [pytest.param(2, marks=pytest.mark.extended), pytest.param(4, marks=pytest.mark.slow)]
)
def test_ranks_answer_as_an_engine_with_workers_does(world, talkers, tmp_path, threaded_ranks):
    launcher = f"-m torch.distributed.run --nproc-per-node {world} --rdzv-backend c10d".split()
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, torchrun_rank.__file__, *talkers[:2], tmp_path]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    for group in range(world // 2):
        first, second = ((tmp_path / str(2 * group + i)).read_text() for i in range(2))
        updated, refusal, _ = first.splitlines()
        assert first == second
        assert "the ranks of a tensor group differ" in refusal
        options = torchrun_rank.OPTIONS | {"num_gpu_blocks_override": 32}
        with LLM(talkers.new, tensor_parallel_size=2, **options) as fresh:
            assert updated == torchrun_rank.answers(fresh, f"group {group} " * 4)


def test_a_rank_by_itself_needs_no_group(make_llm):
    assert answers(make_llm(**EXTERNAL, **SMALL)) == answers(make_llm(**SMALL))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "start this program with torchrun"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size does not work with external"),
        ({"tensor_parallel_size": 2, "kv_offloading_size": 1}, "kv_offloading_size does not work"),
    ],
)
def test_what_cannot_work_is_refused(options, message, make_llm):
    with pytest.raises(ValueError, match=message):
        make_llm(**EXTERNAL, **options)


def test_requests_that_come_at_any_time_are_refused(tiny_llama):
    with pytest.raises(ValueError, match="works only with LLM"):
        AsyncLLM(tiny_llama, skip_tokenizer_init=True, **EXTERNAL)
