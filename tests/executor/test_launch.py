"""What is settled before any rank runs. No cluster is started."""

import os
import subprocess
import sys
from contextlib import closing
from unittest.mock import Mock, call

import psutil
import pytest

from octavo import AsyncLLM, ModelRegistry
from octavo.core.options import EngineOptions
from octavo.executor import distributed, ray_actors
from octavo.frontend.client.engine_process import EngineProcess
from octavo.models import registry


def test_ranks_are_told_where_relative_folders_are(tiny_llama, make_llm, monkeypatch):
    monkeypatch.chdir(tiny_llama.parent)
    monkeypatch.setattr(distributed, "_launch", Mock())
    monkeypatch.setattr(distributed, "WorkerGroup", workers := Mock())
    workers().replies.side_effect = InterruptedError
    name = tiny_llama.name
    with pytest.raises(InterruptedError):
        make_llm(name, tensor_parallel_size=2, speculative_config={"model": name})
    told = workers().command.call_args.args[0].options
    assert told.model.model == told.drafting.speculation.model == str(tiny_llama)


def test_a_ray_address_where_nothing_answers_is_not_passed_over(make_llm, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", init := Mock(side_effect=ConnectionError))
    with pytest.raises(ValueError, match="no Ray cluster answers at RAY_ADDRESS"):
        make_llm(distributed_executor_backend="ray")
    init.assert_called_once_with("127.0.0.1:1")


@pytest.mark.parametrize("address", [None, "", "auto", "local"])
def test_with_no_cluster_none_is_started_and_the_ranks_are_processes(address, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    if address is not None:
        monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr(ray_actors, "ray", ray := Mock(["init", "is_initialized"]))
    ray.is_initialized.return_value, ray.init.side_effect = False, ConnectionError
    monkeypatch.setattr(distributed, "Processes", processes := Mock())
    options = EngineOptions.from_keywords(distributed_executor_backend="ray", data_parallel_size=2)
    with pytest.warns(UserWarning, match="No Ray cluster is running, so the ranks are local"):
        assert distributed._launch(options, 0) is processes.return_value
    # Only this address makes Ray raise where it would start a cluster.
    assert ray.init.call_args_list == ([] if address == "local" else [call("auto")])


def test_ray_ranks_are_sent_the_drivers_hub_variables_and_no_others(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HF_TOKEN": "t", "NCCL_DEBUG": "1", "OCTAVO_API_KEY": "k"})
    monkeypatch.setattr(ray_actors, "ray", ray := Mock())
    monkeypatch.setattr(ray_actors.RayActors, "_connect", Mock())
    node = {"NodeID": "a", "NodeManagerHostname": "h", "NodeManagerAddress": "127.0.0.1"}
    ray.nodes.return_value = [node | {"Resources": {"CPU": 1}, "Alive": True}]
    ray.util.get_current_placement_group().bundle_specs = [{"CPU": 1}]
    ray.util.placement_group_table.return_value = {"bundles_to_node_id": ["a"]}
    ray.get.return_value = [0]
    ray_actors.RayActors(EngineOptions.from_keywords(device="cpu"))
    _, environment, _ = ray.remote().options().remote().serve.remote.call_args.args
    assert environment == {"HF_TOKEN": "t", "NCCL_DEBUG": "1"}


REMOTE_RANK = """
import socket
from octavo.executor import remote, worker

def serve(channel):
    from huggingface_hub import constants
    print(constants.HF_HUB_CACHE, constants.HF_HUB_ETAG_TIMEOUT)

worker.serve, rank = serve, remote.RemoteWorker()
with socket.create_connection(("127.0.0.1", rank.listen("127.0.0.1"))) as driver:
    driver.sendall(b"key")
    rank.serve(b"key", {"HF_HUB_CACHE": "/drivers", "HF_HUB_ETAG_TIMEOUT": "1"}, 5)
"""


def test_they_take_effect_unless_the_node_has_its_own(monkeypatch):
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "7")
    assert subprocess.check_output([sys.executable, "-c", REMOTE_RANK]) == b"/drivers 7\n"


def test_the_cores_of_a_servers_machine_do_not_size_its_ranks(tiny_llama, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    options = EngineOptions.from_keywords(model=tiny_llama, tensor_parallel_size=2)
    with closing(EngineProcess(options, 60)) as engine:
        assert "OMP_NUM_THREADS" not in psutil.Process(engine._child._process.pid).environ()


@pytest.mark.parametrize("option", ["tensor_parallel_size", "data_parallel_size"])
def test_a_registered_family_is_not_lost_on_the_way_to_a_process(tiny_llama, option, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    ModelRegistry.register_model("LlamaForCausalLM", "octavo.models.families.llama:llama")
    with pytest.raises(ValueError, match="register_model does not reach"):
        AsyncLLM(tiny_llama, skip_tokenizer_init=True, **{option: 2})
