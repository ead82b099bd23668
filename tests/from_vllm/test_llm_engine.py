import subprocess
import sys
from dataclasses import replace

import pytest

from octavo import LLM, RequestOutputKind, SamplingParams
from octavo.core.outputs import GenerationError
from octavo.v1.metrics.reader import Counter, Gauge, Vector

PROMPTS = [{"prompt_token_ids": [5, 6, 7 + i] * (i + 1)} for i in range(3)]
PARAMS = SamplingParams(n=2, seed=1, max_tokens=5, ignore_eos=True, prompt_logprobs=0)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, skip_tokenizer_init=True) as llm:
        yield llm


def run(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_stepping_gives_what_generate_gives(llm, kind):
    expected, engine, outputs = llm.generate(PROMPTS, PARAMS, use_tqdm=False), llm.llm_engine, []
    for i, prompt in enumerate(PROMPTS):
        engine.add_request(f"r{i}", prompt, replace(PARAMS, output_kind=kind))
        outputs += engine.step()
    outputs += run(engine)
    for i, whole in enumerate(expected):
        own = [each for each in outputs if each.request_id == f"r{i}"]
        assert (len(own) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
        assert own[0].prompt_logprobs == whole.prompt_logprobs and own[-1].finished
        parts = own if kind is RequestOutputKind.DELTA else own[-1:]
        for sample in whole.outputs:
            pieces = [c.token_ids for p in parts for c in p.outputs if c.index == sample.index]
            assert [token for piece in pieces for token in piece] == sample.token_ids


def test_generate_waits_for_no_request_of_the_step_loop(llm):
    engine = llm.llm_engine
    engine.add_request("a", PROMPTS[0], PARAMS)
    with pytest.raises(ValueError, match="in use"):
        engine.add_request("a", PROMPTS[0], PARAMS)
    with pytest.raises(RuntimeError, match="finish or abort"):
        llm.generate(PROMPTS)
    assert engine.step() and not engine.reset_prefix_cache()
    engine.abort_request(["a", "unknown"])
    assert engine.step() == [] and engine.get_num_unfinished_requests() == 0
    assert llm.generate(PROMPTS[0], use_tqdm=False)[0].finished


def test_a_request_fails_alone(llm):
    engine, broken = llm.llm_engine, SamplingParams(logits_processors=[lambda tokens, row: 1 / 0])
    engine.add_request("good", PROMPTS[0], PARAMS)
    engine.add_request("bad", PROMPTS[1], broken)
    with pytest.raises(GenerationError, match="'bad' failed"):
        run(engine)
    last = run(engine)[-1]
    assert last.outputs == llm.generate(PROMPTS[0], PARAMS, use_tqdm=False)[0].outputs


def test_an_interrupted_step_does_not_leave_the_loop_spinning(llm, monkeypatch):
    engine = llm.llm_engine
    engine.add_request("a", PROMPTS[0], PARAMS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm._engine, "step", lambda: 1 / 0)
        engine.step()
    with pytest.raises(GenerationError, match="interrupted"):
        engine.step()
    assert not engine.has_unfinished_requests()


def test_metrics_count_calls_steps_and_drafts(tiny_llama):
    drafts = {"model": str(tiny_llama), "num_speculative_tokens": 2}
    prompt = {"prompt_token_ids": list(range(5, 45))}
    with LLM(tiny_llama, skip_tokenizer_init=True, speculative_config=drafts) as llm:
        params = SamplingParams(n=2, seed=1, max_tokens=9, ignore_eos=True)
        (output,) = llm.generate(prompt, params, use_tqdm=False)
        llm.llm_engine.add_request("a", prompt, params)
        assert any(m.value for m in llm.get_metrics() if m.name == "vllm:num_requests_waiting")
        samples = output.outputs + run(llm.llm_engine)[-1].outputs
        found = {each.name.removeprefix("vllm:"): each for each in llm.get_metrics()}
    accepted = sum(sample.num_accepted_draft_tokens for sample in samples)
    counters = {"prompt_tokens": 80, "prefix_cache_hits": 32, "generation_tokens": 36}
    for name, value in (counters | {"spec_decode_num_accepted_tokens": accepted}).items():
        assert isinstance(found[name], Counter) and found[name].value == value, name
    by_position = found["spec_decode_num_accepted_tokens_per_pos"]
    assert isinstance(by_position, Vector) and sum(by_position.values) == accepted
    assert isinstance(found["num_requests_running"], Gauge)


def test_the_paths_of_plain_types_load_no_torch():
    paths = "sampling_params pooling_params lora.request outputs logprobs inputs engine.arg_utils"
    code = "".join(f"import octavo.{path}\n" for path in [*paths.split(), "utils"])
    code += "import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
