"""Two Ray nodes in network namespaces, joined only by a link that is cut while they generate."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.executor.test_ray import ENVIRONMENT, node
from tests.waiting import wait_until

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
DRIVER = """
import os, sys
from octavo import LLM, SamplingParams

llm = LLM(sys.argv[1], skip_tokenizer_init=True, tensor_parallel_size=2, pipeline_parallel_size=2,
          distributed_executor_backend="ray", distributed_timeout_seconds=20)
params = SamplingParams(max_tokens=20, ignore_eos=True)
try:
    while True:
        (output,) = llm.generate([[5, 6]], params, use_tqdm=False)
        print("answered", len(output.outputs[0].token_ids), flush=True)
except RuntimeError as error:
    print("failed", error, flush=True)
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def ranks():
    return [p for p in psutil.process_iter(["name"]) if p.info["name"].startswith("ray::Remote")]


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
def test_cutting_the_link_fails_the_request_and_names_the_node(tiny_llama):
    a, b = (f"octavo-{os.getpid()}-{name}" for name in "ab")
    with ExitStack() as stack:
        for space in a, b:
            ip(f"netns add {space}")
            stack.callback(ip, f"netns delete {space}")
        ip(f"link add wire netns {a} type veth peer name wire netns {b}")
        for space, address, flags in (
            (a, HEAD, ["--head", "--port=6379", "--include-dashboard=false"]),
            (b, OTHER, [f"--address={HEAD}:6379"]),
        ):
            for words in f"address add {address}/24 dev wire", "link set wire up", "link set lo up":
                ip(f"-n {space} {words}")
            stack.enter_context(node(address, *flags, inside=["ip", "netns", "exec", space]))

        command = ["ip", "netns", "exec", a, sys.executable, "-c", DRIVER, tiny_llama]
        env = os.environ | ENVIRONMENT | {"RAY_ADDRESS": f"{HEAD}:6379"}
        del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        driver = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
        stack.callback(driver.kill)
        assert "answered 20\n" in driver.stdout
        assert len(ranks()) == 4
        ip(f"-n {b} link set wire down")
        failure = next(line for line in driver.stdout if line.startswith("failed"))
        assert f"({OTHER}): silent for 20 s" in failure and HEAD not in failure
        wait_until(lambda: not ranks())
