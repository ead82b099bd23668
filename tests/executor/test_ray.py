"""A real Ray cluster of two nodes on this machine, started as users start one."""

import os
import random
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from transformers import AutoModelForCausalLM

from octavo import LLM
from tests import tiny
from tests.executor.test_expert_parallel import PROMPTS, layout
from tests.models import test_experts
from tests.models.test_families import scored
from tests.waiting import wait_until

pytestmark = pytest.mark.extended

PROMPT = tiny.random_prompt(random.Random(0), 40)
ON_RAY = {"distributed_executor_backend": "ray", "dtype": "float32"}
LOOPBACK = "127.0.0.1"
# `ray start`, kept from looking for a route to the internet to learn its address.
RAY_START = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
address = sys.argv.pop()
services.get_node_ip_address = lambda *_: address
main()
"""
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Likewise for the processes that it starts.
    "RAY_USAGE_STATS_ENABLED": "0",
}


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def node(address, *flags, inside=()):
    sizes = "--num-cpus=2", "--object-store-memory=80000000", "--disable-usage-stats"
    command = [
        *inside,
        sys.executable,
        "-c",
        RAY_START,
        "start",
        "--block",
        *sizes,
        *flags,
        address,
    ]
    # Without this file a head asks the clouds' metadata services where it is, statistics or not.
    home = tempfile.TemporaryDirectory()
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    env = os.environ | ENVIRONMENT | {"PYTHONUNBUFFERED": "1", "HOME": home.name}
    process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
    try:
        assert any("Ray runtime started" in line for line in process.stdout)
        yield
    finally:
        for each in *psutil.Process(process.pid).children(recursive=True), process:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        home.cleanup()


@pytest.fixture(scope="module")
def cluster():
    port = free_port()
    address = f"{LOOPBACK}:{port}"
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        for name, value in (ENVIRONMENT | {"RAY_ADDRESS": address}).items():
            patch.setenv(name, value)
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        stack.enter_context(node(LOOPBACK, "--head", f"--port={port}", "--include-dashboard=false"))
        stack.enter_context(node(LOOPBACK, f"--address={address}"))
        stack.callback(ray.shutdown)
        yield


def test_more_ranks_than_a_node_has(cluster, tiny_llama, make_llm):
    master = {"master_addr": LOOPBACK, "master_port": free_port()}
    llm = make_llm(tensor_parallel_size=2, pipeline_parallel_size=2, **master, **ON_RAY)
    assert tuple(master.values()) in {c.laddr for c in psutil.net_connections() if not c.raddr}
    tiny.assert_matches_transformers(llm, AutoModelForCausalLM.from_pretrained(tiny_llama), PROMPT)
    (group,) = ray.util.placement_group_table().values()
    assert len(set(group["bundles_to_node_id"].values())) == 2
    llm.close()
    wait_until(lambda: ray.available_resources().get("CPU") == 4)


@pytest.mark.slow
def test_experts_divided_among_the_nodes_give_one_ranks_bits(cluster, tmp_path, make_llm):
    test_experts.save(tmp_path, "qwen2_moe")
    with make_llm(tmp_path, **layout(4), **ON_RAY) as llm:
        assert scored(llm, PROMPTS) == scored(make_llm(tmp_path, dtype="float32"), PROMPTS)
    wait_until(lambda: ray.available_resources().get("CPU") == 4)


def test_a_cluster_that_is_too_small_says_what_it_has(cluster, make_llm):
    with pytest.raises(ValueError, match="no room for 6 ranks of 1 CPU each; 4 CPUs") as caught:
        make_llm(tensor_parallel_size=6, placement_timeout_seconds=1, **ON_RAY)
    assert all(each["NodeID"][:12] in str(caught.value) for each in ray.nodes())
    with pytest.raises(ValueError, match="2 ranks of 1 GPU each"):
        make_llm(tensor_parallel_size=2, device="cuda", placement_timeout_seconds=1, **ON_RAY)


@pytest.mark.slow
def test_it_reuses_the_placement_group_that_it_runs_in(cluster, tiny_llama):
    @ray.remote(num_cpus=1)
    def generate(folder, options):
        with LLM(folder, skip_tokenizer_init=True, tensor_parallel_size=2, **options) as llm:
            return llm.generate([[5, 6]], use_tqdm=False)[0].finished

    group = ray.util.placement_group([{"CPU": 1}] * 4)  # It leaves nothing for another.
    inside = generate.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0))
    assert ray.get(inside.remote(str(tiny_llama), ON_RAY))
    ray.util.remove_placement_group(group)
