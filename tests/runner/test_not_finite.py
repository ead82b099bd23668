"""Numbers at the edge of their type: the large survive, and NaN fails its own request."""

import pytest
import torch
from transformers import LlamaConfig

from octavo.core.messages import Beams, Request, Sampling
from tests import tiny

POISON = 100


def save(folder, change):
    model = tiny.save_model(folder, LlamaConfig(**tiny.LLAMA | {"tie_word_embeddings": False}))
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    return model


def test_keys_and_values_beyond_float16_survive_in_a_bfloat16_model(make_llm, tmp_path):
    def magnify(model):
        """By powers of two that cancel, so no rounding changes."""
        for layer in model.model.layers:
            attention = layer.self_attn
            for up, down in (
                (attention.k_proj, attention.q_proj),
                (attention.v_proj, attention.o_proj),
            ):
                up.weight *= 2**20
                down.weight /= 2**20

    def answer(folder):
        llm = make_llm(folder, dtype="bfloat16")
        return tiny.generate(llm, {"prompt_token_ids": [*range(3, 40)]}, seed=0, logprobs=3)[0]

    save(tmp_path / "plain", lambda model: None)
    save(tmp_path / "large", magnify)
    assert answer(tmp_path / "large").outputs == answer(tmp_path / "plain").outputs


def finish(llm, **requests):
    """The last delta of each request, when all run together."""
    engine = llm._engine
    for name, fields in requests.items():
        engine.submit(Request(id=name, **fields))
    return {d.request_id: d for _ in iter(lambda: engine.busy, False) for d in engine.step()}


@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8"])
def test_a_nan_state_fails_its_own_request(make_llm, tmp_path, quantization):
    save(tmp_path, lambda model: model.model.embed_tokens.weight[POISON, :1].fill_(torch.nan))
    llm, spoiled = make_llm(tmp_path, quantization=quantization), [*range(3, 23), POISON, 5]
    scored = Sampling(logprobs=2, prompt_logprobs=1)
    last = finish(
        llm,
        scoring={"prompt": spoiled, "max_tokens": 0, "sampling": scored},
        generating={"prompt": spoiled, "max_tokens": 2},
        beams={
            "prompt": spoiled,
            "max_tokens": 2,
            "sampling": Sampling(logprobs=2),
            "beams": Beams(2, 1.0),
        },
        sound={"prompt": spoiled[:-2], "max_tokens": 3, "sampling": scored},
    )
    assert last.pop("sound").finish_reason == "length"
    assert len(last) == 3 and all("not finite" in delta.error for delta in last.values())


def test_a_nan_embedding_fails_its_own_request(make_llm, tmp_path):
    save(tmp_path, lambda model: model.model.embed_tokens.weight[POISON].fill_(torch.nan))
    prompts = {"spoiled": [5, POISON, 6], "sound": [5, 6]}
    llm = make_llm(tmp_path, runner="pooling")
    last = finish(llm, **{name: {"prompt": p, "max_tokens": 0} for name, p in prompts.items()})
    assert "not finite" in last["spoiled"].error and last["sound"].pooled


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 1},
        {"max_tokens": 0, "prompt_logprobs": 0},
        {"logprobs": 0, "logits_processors": [lambda _, logits: logits.nan_to_num()]},
    ],
)
def test_one_nan_among_the_logits_is_not_passed_over(make_llm, tmp_path, params):
    save(tmp_path, lambda model: model.lm_head.weight[POISON].fill_(torch.nan))
    with pytest.raises(RuntimeError, match="not finite"):
        tiny.generate(make_llm(tmp_path), {"prompt_token_ids": [5, 6]}, **params)
