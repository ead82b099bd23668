import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from octavo import LLM, SamplingParams, TokensPrompt
from tests import tiny

PROMPT = tiny.random_prompt(random.Random(0), 20)


def test_chat(smol):
    question = "What is the capital of France?"
    as_text = [{"role": "user", "content": question}]
    as_parts = [{"role": "user", "content": [{"type": "text", "text": question}]}]
    first, second = smol.chat([as_text, as_parts], SamplingParams(temperature=0, max_tokens=40))
    expected = smol.get_tokenizer().apply_chat_template(as_text, add_generation_prompt=True)
    assert first.prompt_token_ids == second.prompt_token_ids == expected["input_ids"]
    answer = first.outputs[0]
    assert "Paris" in answer.text and answer.finish_reason == "stop"
    assert answer.text == smol.get_tokenizer().decode(answer.token_ids, skip_special_tokens=True)


def test_a_chat_can_go_on_with_its_last_message(smol):
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Good"}]
    (output,) = smol.chat(begun, SamplingParams(max_tokens=1), continue_final_message=True)
    assert output.prompt.endswith("assistant\nGood")


def test_a_stop_string_across_tokens(smol):
    def count(**params):
        (output,) = tiny.generate(smol, "one, two, three,", temperature=0, **params)
        return output.outputs[0]

    assert count().text.startswith(" four, five, six")
    stopped = count(stop="r, fi")
    assert (stopped.text, stopped.stop_reason, len(stopped.token_ids)) == (" four"[:-1], "r, fi", 3)
    assert count(stop=",", min_tokens=3).text == " four, five"


def test_options_after_one_context_score_it_once(smol):
    context = "A long context about owls and their habits. " * 12
    options = [context + ending for ending in ("Yes", "No", "Perhaps so", "Never")]
    outputs = tiny.generate(smol, options, prompt_logprobs=0, max_tokens=1)
    length = len(outputs[0].prompt_token_ids)
    assert outputs[0].num_cached_tokens == 0
    for output in outputs[1:]:
        assert output.num_cached_tokens > length - 20
        assert output.prompt_logprobs[: length - 2] == outputs[0].prompt_logprobs[: length - 2]
        assert output.prompt_logprobs[0] is None
        assert [list(each) for each in output.prompt_logprobs[1:]] == [
            [token] for token in output.prompt_token_ids[1:]
        ]


def test_a_salt_keeps_caches_apart(make_llm):
    llm = make_llm()
    cached = [tiny.generate(llm, PROMPT | {"cache_salt": s})[0].num_cached_tokens for s in "aba"]
    assert cached == [0, 0, 16]


def test_the_end_of_the_context_and_truncation(make_llm):
    llm = make_llm(max_model_len=21)
    answer = tiny.generate(llm, PROMPT, max_tokens=None, ignore_eos=True)[0].outputs[0]
    assert (len(answer.token_ids), answer.finish_reason) == (1, "length")
    (output,) = tiny.generate(llm, PROMPT, truncate_prompt_tokens=5)
    assert output.prompt_token_ids == PROMPT["prompt_token_ids"][-5:]


def test_arrays_and_torch_objects_are_taken_for_what_they_mean(make_llm):
    llm = make_llm(dtype=torch.float32, max_num_seqs=None, max_model_len=np.int64(64))
    params = SamplingParams(temperature=np.float32(0), top_p=None, max_tokens=np.int64(3))
    forms = [4, 5], (4, 5), np.array([4, 5]), torch.tensor([4, 5]), list(np.array([4, 5]))
    outputs = llm.generate([TokensPrompt(prompt_token_ids=ids) for ids in forms], params)
    assert all(output.outputs == outputs[0].outputs for output in outputs)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "empty"),
        ([3, 211], {}, "id 211.*0 to 210"),
        ([-1], {}, "id -1"),
        ([1.5], {}, "prompt_token_ids"),
        ([3] * 512, {}, "512 tokens.*max_model_len is 512"),
        ([3] * 60, {"max_tokens": 6}, "60 tokens with 6 more.*holds 64"),
        ([3], {"logprobs": 21}, "21.*20"),
        ([3], {"logit_bias": {211: 1}}, "logit_bias.*211"),
        ([3], {"stop": "x"}, "tokenizer"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(make_llm, prompt, params, message):
    llm, steps = make_llm(num_gpu_blocks_override=4), []
    good = SamplingParams(logits_processors=[lambda _, logits: steps.append(1) or logits])
    with pytest.raises(ValueError, match=rf"prompts\[1\]: .*{message}"):
        llm.generate([PROMPT, {"prompt_token_ids": prompt}], [good, SamplingParams(**params)])
    assert not steps
    llm.generate({"prompt_token_ids": [3] * 60}, SamplingParams(max_tokens=5))


@pytest.mark.parametrize(
    ("text", "message"), [("", "empty"), ("\x04", "empty"), ("a\ud800", "surrogate")]
)
def test_odd_text(smol, text, message):
    with pytest.raises(ValueError, match=message):
        smol.generate(text)


@pytest.mark.parametrize(
    "params",
    [
        *({name: bad} for name in ("temperature", "top_p", "min_p") for bad in (math.nan, -1)),
        *({f"{name}_penalty": math.inf} for name in ("presence", "frequency", "repetition")),
        {"temperature": math.inf},
        {"logit_bias": {1: math.nan}},
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"seed": 2**64},
        {"top_k": 1.5},
        {"stop": ""},
    ],
    ids=str,
)
def test_bad_sampling_params_are_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SamplingParams(**params)


def test_params_changed_after_they_were_made_are_checked_too(make_llm):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p=7"):
        make_llm().generate(PROMPT, params)


def test_vllms_spellings_of_what_we_do_anyway(make_llm):
    llm = make_llm(tensor_parallel_size=1, disable_log_stats=True, max_model_len=-1, swap_space=2)
    params = SamplingParams(logit_bias={np.int64(9): 100}, max_tokens=1)
    assert llm.generate([[4, 5]], params, lora_request=None)[0].outputs[0].token_ids == [9]
    with pytest.raises(ValueError, match="enable_eplb"):
        make_llm(enable_eplb=True)


def test_mistakes_in_a_chat_are_not_sent_to_the_model(smol):
    with pytest.raises(ValueError, match="content"):
        smol.chat([{"role": "user", "text": "Hello"}])
    with pytest.raises(ValueError, match="not a path"):
        smol.chat([{"role": "user", "content": "Hello"}], chat_template="./my.jinja")


def test_bad_options():
    with pytest.raises(ValueError, match="did you mean max_model_len"):
        LLM(max_model_length=5)
    with pytest.raises(ValueError, match="block_size=8"):
        LLM(block_size=8)


def test_a_failing_processor_is_reported_and_the_llm_goes_on(make_llm):
    llm = make_llm()
    params = [SamplingParams(ignore_eos=True), SamplingParams(logits_processors=[lambda *_: 1 / 0])]
    with pytest.raises(RuntimeError, match=r"prompts\[1\].*ZeroDivisionError") as failure:
        llm.generate([PROMPT] * 2, params)
    assert [output.finished for output in failure.value.outputs] == [True, False]
    with pytest.raises(RuntimeError, match="no token can be sampled"):
        tiny.generate(llm, PROMPT, allowed_token_ids=[2], min_tokens=1)
    assert tiny.generate(llm, PROMPT)[0].finished


def test_ctrl_c_at_any_call_leaves_a_working_llm(make_llm):
    prompts, params = [PROMPT] * 3, {"seed": 1, "max_tokens": 3, "logprobs": 1}
    expected = [output.outputs for output in tiny.generate(make_llm(), prompts, **params)]
    llm, interruptions = make_llm(), 0
    for countdown in range(1, 1500, 37):

        def interrupt(frame, *_):
            nonlocal countdown
            countdown -= "octavo" in frame.f_globals.get("__name__", "")
            if countdown == 0:
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            tiny.generate(llm, prompts, **params)
        except KeyboardInterrupt:
            interruptions += 1
        finally:
            sys.settrace(None)
        assert [output.outputs for output in tiny.generate(llm, prompts, **params)] == expected
    assert interruptions > 5


def test_a_script_needs_no_main_guard_and_loads_no_server(tiny_llama, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, octavo\n"
        "assert 'torch' not in sys.modules\n"
        f"llm = octavo.LLM({str(tiny_llama)!r}, skip_tokenizer_init=True)\n"
        "print(llm.generate({'prompt_token_ids': [1]})[0].finished)\n"
        "assert not {'fastapi', 'uvicorn', 'ray', 'octavo.server'} & set(sys.modules)\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "True\n"
