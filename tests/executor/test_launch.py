"""What is settled before any rank runs. No cluster is started."""

from contextlib import closing
from unittest.mock import Mock

import psutil
import pytest

from octavo import AsyncEngineArgs, AsyncLLM, ModelRegistry
from octavo.executor import distributed
from octavo.frontend.engine_process import EngineProcess
from octavo.models import registry


def test_ranks_are_told_where_relative_folders_are(tiny_llama, make_llm, monkeypatch):
    monkeypatch.chdir(tiny_llama.parent)
    monkeypatch.setattr(distributed, "_launch", Mock())
    monkeypatch.setattr(distributed, "Fleet", fleet := Mock())
    fleet().replies.side_effect = InterruptedError
    name = tiny_llama.name
    with pytest.raises(InterruptedError):
        make_llm(name, tensor_parallel_size=2, speculative_config={"model": name})
    told = fleet().order.call_args.args[0].options
    assert told.model.model == told.drafting.speculation.model == str(tiny_llama)


def test_a_ray_address_where_nothing_answers_is_not_passed_over(make_llm, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", init := Mock(side_effect=ConnectionError))
    with pytest.raises(ValueError, match="no Ray cluster answers at RAY_ADDRESS"):
        make_llm(distributed_executor_backend="ray")
    init.assert_called_once_with("127.0.0.1:1")


def test_the_cores_of_a_servers_machine_do_not_size_its_ranks(tiny_llama, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    options = AsyncEngineArgs(model=tiny_llama, tensor_parallel_size=2)
    with closing(EngineProcess(options, 60)) as engine:
        assert "OMP_NUM_THREADS" not in psutil.Process(engine._child._process.pid).environ()


@pytest.mark.parametrize("option", ["tensor_parallel_size", "data_parallel_size"])
def test_a_registered_family_is_not_lost_on_the_way_to_a_process(tiny_llama, option, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    ModelRegistry.register_model("LlamaForCausalLM", "octavo.models.llama:llama")
    with pytest.raises(ValueError, match="register_model does not reach"):
        AsyncLLM(tiny_llama, skip_tokenizer_init=True, **{option: 2})
