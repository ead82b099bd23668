"""Requests outlive their engine: one in a real process, and, to try more models, on a thread."""

import asyncio
import os
import random
import shutil
from pathlib import Path
from queue import SimpleQueue
from unittest.mock import Mock

import psutil
import pytest
import torch
import transformers
from PIL import Image

from octavo import AsyncLLM, PoolingParams, SamplingParams
from octavo.core.messages import Answer, Control, EngineStats, Report, ResetPrefixCache
from octavo.core.options import EngineOptions
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.engine.engine import Engine
from octavo.frontend.client import recovery, replicas
from octavo.frontend.client.engine_thread import EngineThread
from octavo.frontend.client.recovery import Recovery
from octavo.frontend.client.replicas import engine_processes
from octavo.frontend.client.streams import EngineUnavailable
from octavo.frontend.outputs.builder import RequestFault
from tests import tiny, tiny_hybrids, tiny_media
from tests.frontend.inputs.test_lora import save_adapter
from tests.waiting import wait_until

LONG = {"max_tokens": 48, "ignore_eos": True}
KINDS = [
    {"temperature": 0},
    {"seed": 3, "top_p": 0.9, "logprobs": 2, "prompt_logprobs": 2},
    {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1},
    {"n": 4, "stop_token_ids": list(range(10, 20)), "min_tokens": 2, "prompt_logprobs": 0},
    {"use_beam_search": True, "n": 2, "max_tokens": 14},
]
TEXT_KINDS = [
    {"structured_outputs": StructuredOutputsParams(regex=r"(\d[a-f]-){12}!"), "ignore_eos": False},
    {"n": 4, "stop": list("abcdefgh")},
]


def prepare(llm, kinds, length=20):
    rng = random.Random(0)
    return [llm.prepare(tiny.random_prompt(rng, length), SamplingParams(**LONG | k)) for k in kinds]


def answers(llm, batch):
    """What each request gives when it is run at the same time as the others."""

    async def answer(prepared):
        try:
            (output,) = await llm.streams.finish([prepared], 0)
        except RequestFault as error:
            return str(error)
        return output.outputs, output.prompt_logprobs, output.pooled

    async def together():
        return await asyncio.wait_for(asyncio.gather(*map(answer, batch)), 300)

    results = asyncio.run(together())
    asyncio.run(llm.reset_prefix_cache(True))  # No delta is on its way now, so ids can be reused.
    return results


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:::peft", "ignore::DeprecationWarning")
def test_a_kill_a_freeze_and_a_request_that_kills(tiny_llava, tmp_path, monkeypatch, caplog):
    monkeypatch.syspath_prepend(Path(__file__).parent / "faulty")
    monkeypatch.setenv("FAULT_FILE", str(fault := tmp_path / "fault"))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_llava)
    _, adapter = save_adapter(tmp_path / "lora", model, target_modules=["down_proj"])
    picture = Image.effect_mandelbrot((40, 40), (-2, -1, 1, 1), 50).convert("RGB")
    seeing = {"prompt": "<image>What?", "multi_modal_data": {"image": picture}}
    options = EngineOptions.from_keywords(model=str(tiny_llava), enable_lora=True)
    others = set(psutil.Process().children())
    with AsyncLLM.over(engine_processes(options, step_timeout=5), options) as llm:
        batch = prepare(llm, KINDS + TEXT_KINDS)
        batch += [llm.prepare(p, SamplingParams(**LONG), adapter) for p in ("Hello", seeing)]
        expected = answers(llm, batch)
        for restarts, order in enumerate(["SIGKILL 9", "SIGSTOP 2"], 1):
            fault.write_text(order)
            assert answers(llm, batch) == expected
            assert llm.streams.stats.restarts == restarts
        assert "signal 9" in caplog.text and "no step in 5 s" in caplog.text

        poison = llm.prepare("Hi", SamplingParams(**LONG, seed=666))
        failure, *innocent = answers(llm, [poison, *batch])
        assert "ended the engine again" in failure and innocent == expected

        llm.streams.restart_barriers.add("its weights were replaced")
        fault.write_text("SIGKILL 1")
        with pytest.raises(EngineUnavailable, match="cannot be restarted: its weights"):
            answers(llm, batch)
    assert set(psutil.Process().children()) <= others


def on_threads(model, **options):
    """An `AsyncLLM` whose engine is replaced when a step raises."""
    options = EngineOptions.from_keywords(model=str(model), **options)
    first = EngineThread(options, None)
    return AsyncLLM.over(Recovery(first, lambda _: EngineThread(options, None)), options)


def assert_resumes(llm, batch, monkeypatch, steps):
    expected, count = answers(llm, batch), iter(range(10**6))

    def start_or_raise(engine, step, start=Engine._start):
        if (number := next(count)) == 0:  # A request that met two deaths alone would be blamed.
            wait_until(lambda: len(list(llm.streams.open_requests())) == len(batch))
        if number in steps:
            raise MemoryError
        start(engine, step)

    monkeypatch.setattr(Engine, "_start", start_or_raise)
    assert answers(llm, batch) == expected
    assert llm.streams.stats.restarts == len(steps)


def test_every_kind_of_request_resumes(tiny_llava, monkeypatch):
    with on_threads(tiny_llava, max_num_batched_tokens=64) as llm:
        assert_resumes(llm, prepare(llm, KINDS + TEXT_KINDS), monkeypatch, {1, 12, 45})


def test_a_weight_that_is_refused_bars_no_restart(tiny_llama, monkeypatch):
    with on_threads(tiny_llama, skip_tokenizer_init=True) as llm:
        with pytest.raises(ValueError, match="no weight colour"):
            asyncio.run(llm.load_weights({"colour": torch.ones(3)}))
        assert_resumes(llm, prepare(llm, KINDS[:2]), monkeypatch, {3})


def test_embeddings_are_computed_again(tiny_llama, monkeypatch):
    options = {"runner": "pooling", "skip_tokenizer_init": True, "max_num_batched_tokens": 32}
    with on_threads(tiny_llama, **options) as llm:
        prompts = [tiny.random_prompt(random.Random(seed), 50) for seed in range(4)]
        batch = [llm.prepare_pooling(llm.embedder, prompt, PoolingParams()) for prompt in prompts]
        assert_resumes(llm, batch, monkeypatch, {2})


def test_a_sequence_resumes_in_its_rotary_regime(tiny_llama, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 16.0}
    overrides = {"rope_parameters": rope}
    with on_threads(tiny_llama, skip_tokenizer_init=True, hf_overrides=overrides) as llm:
        assert llm.requests.limits.rotary.original_length == 32
        assert_resumes(llm, prepare(llm, KINDS[:4]), monkeypatch, {5, 30})


def test_a_recurrent_state_is_computed_again(tmp_path, monkeypatch):
    tiny_hybrids.save(tmp_path, "qwen3_5_text")
    with on_threads(tmp_path, skip_tokenizer_init=True) as llm:
        assert_resumes(llm, prepare(llm, KINDS[:4]), monkeypatch, {21})


def test_an_encoders_input_is_encoded_again(tmp_path, monkeypatch):
    tiny_media.save_bart(tmp_path)
    with on_threads(tmp_path) as llm:
        assert_resumes(llm, prepare(llm, KINDS), monkeypatch, {6})


class Engines:
    """A `Recovery` over engines that do only what a test does in their name."""

    def __init__(self):
        self.started, self.listener = SimpleQueue(), Mock(restart_barriers=set())
        self.restart = Mock(side_effect=lambda _: self._new())
        self.recovery = Recovery(self._new(), self.restart)
        self.recovery.open(self.listener)
        self.next()

    def _new(self):
        client = Mock()
        client.open.side_effect = lambda life: self.started.put((client, life))
        return client

    def next(self):
        self.client, self.life = self.started.get(timeout=60)
        self.life.begun.wait(60)

    def failure(self):
        return wait_until(lambda: self.listener.on_failure.call_args).args[0]

    def last_report(self):
        return self.listener.on_report.call_args.args[0]


@pytest.fixture
def engines(monkeypatch):
    monkeypatch.setattr(recovery, "PAUSES", (0, 0, 0))
    yield (engines := Engines())
    engines.recovery.close()


def test_totals_outlast_an_engine_and_its_last_words_are_dropped(engines):
    dead = engines.life
    dead.on_report(Report([], EngineStats(running=3, preemptions=2)))
    dead.on_failure("killed")
    engines.next()
    engines.life.on_report(Report([], EngineStats(running=1, preemptions=1)))
    dead.on_report(Report([], EngineStats(running=9)))
    assert engines.last_report().stats == EngineStats(running=1, preemptions=3, restarts=1)


def test_a_control_is_sent_again_only_once(engines):
    engines.recovery.send(control := Control(7, ResetPrefixCache()))
    for sent in [((control,),)], []:
        engines.life.on_failure("killed")
        engines.next()
        assert engines.client.send.call_args_list == sent
    heard = [call.args[0].answer for call in engines.listener.on_report.call_args_list]
    assert list(filter(None, heard)) == [Answer(7, error="killed")]


def test_it_gives_up_on_engines_that_do_not_start(engines):
    engines.restart.side_effect = ValueError("no memory")
    engines.life.on_failure("killed")
    assert engines.failure() == "killed, and 3 restarts failed: no memory"


def test_it_gives_up_on_engines_that_never_finish_loading(engines, monkeypatch):
    closings = SimpleQueue()
    stuck = Mock(open=lambda _: closings.get(timeout=60), close=lambda: closings.put(None))
    engines.restart.side_effect = lambda _: stuck
    monkeypatch.setattr(engines.recovery, "_load_seconds", 0)
    engines.life.on_failure("killed")
    assert "did not load" in engines.failure()


def test_it_gives_up_on_engines_that_only_die(engines):
    for _ in range(recovery.MOST_FUTILE_LIVES - 1):
        engines.life.on_failure("killed")
        engines.next()
    engines.life.on_failure("killed")
    assert "have done no work" in engines.failure()


def test_a_restart_keeps_the_cache_and_refuses_other_weights(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(replicas, "EngineProcess", process := Mock())
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    restart = engine_processes(EngineOptions.from_keywords(model=str(folder)), 60)._restart
    restart(Mock(pages=70, state_slots=5))
    cache = process.call_args.args[0].cache
    assert (cache.num_gpu_blocks_override, cache.num_state_slots) == (70, 5)
    os.utime(folder / "model.safetensors", (0, 0))
    with pytest.raises(ValueError, match="have changed"):
        restart(Mock(pages=70, state_slots=5))
