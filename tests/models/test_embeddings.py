"""Embeddings against transformers and sentence-transformers."""

import asyncio
import json
import random

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel

from octavo import LLM, AsyncLLM, PoolingParams
from tests import tiny
from tests.models.test_families import LLAMA, UNGROUPED
from tests.ops.harness import GPU_BACKENDS

TEXTS = ["Owls hunt at night.", "", "naïve café, 東京", "a", "The tide comes in. " * 90]


@pytest.fixture(scope="module")
def minilm():
    with LLM(tiny.MINILM) as llm:
        yield llm


def embed(llm, prompts, **options):
    return np.array([o.outputs.embedding for o in llm.embed(prompts, use_tqdm=False, **options)])


def save_headless(folder, name, settings):
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(name, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder)
    return model


def states_of(model, prompt):
    with torch.no_grad():
        return model(torch.tensor([prompt["prompt_token_ids"]])).last_hidden_state[0].numpy()


def prompts_of(*lengths):
    rng = random.Random(0)
    return [tiny.random_prompt(rng, length) for length in lengths]


def test_minilm_matches_sentence_transformers(minilm):
    library = SentenceTransformer(tiny.MINILM)
    ours = embed(minilm, TEXTS, truncate_prompt_tokens=-1)
    assert (ours * library.encode(TEXTS)).sum(1).min() > 0.9999
    truncated = embed(minilm, TEXTS[:3], pooling_params=PoolingParams(dimensions=64))
    expected = library.encode(TEXTS[:3], truncate_dim=64, normalize_embeddings=True)
    assert (truncated * expected).sum(1).min() > 0.9999


def test_refusals(minilm, make_llm):
    with pytest.raises(ValueError, match=r"prompts\[4\]: .* max_model_len is 256"):
        minilm.embed(TEXTS)
    with pytest.raises(ValueError, match="dimensions=385"):
        minilm.embed("a", pooling_params=PoolingParams(dimensions=385))
    with pytest.raises(ValueError, match="does not generate"):
        minilm.generate("a")
    with pytest.raises(ValueError, match='runner="pooling"'):
        make_llm().embed(prompts_of(3))
    with pytest.raises(ValueError, match="cannot generate"):
        make_llm(tiny.MINILM, runner="generate")
    with pytest.raises(ValueError, match="max_num_batched_tokens=64"):
        make_llm(tiny.MINILM, max_num_batched_tokens=64)


@pytest.mark.parametrize(
    ("name", "backend"), [("bert", "native"), ("bert", "torch"), ("xlm-roberta", "native")]
)
def test_encoders_take_each_input_whole_and_share_no_prefix(name, backend, tmp_path, make_llm):
    settings = UNGROUPED | {
        "max_position_embeddings": 66,
        "pad_token_id": 1,
        "layer_norm_eps": 0.01,
    }
    model = save_headless(tmp_path, name, settings)
    options = {"max_num_batched_tokens": 70, "num_gpu_blocks_override": 5}
    llm = make_llm(tmp_path, dtype="float32", attention_backend=backend, **options)
    prompts = prompts_of(40, 64, 1, 33, 9, 50)
    prompts.append({"prompt_token_ids": prompts[-1]["prompt_token_ids"][:40]})
    raw = {"pooling_params": PoolingParams(normalize=False)}
    together = embed(llm, prompts, **raw)
    assert abs(together - [states_of(model, prompt)[0] for prompt in prompts]).max() < 2e-3
    if backend == "native":
        assert (together == [embed(llm, prompt, **raw)[0] for prompt in prompts]).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "settings", "row"), [("bert", UNGROUPED, 0), ("qwen3", LLAMA, -1)]
)
def test_on_a_gpu(name, settings, row, tmp_path, make_llm):
    model, prompts = save_headless(tmp_path, name, settings), prompts_of(11, 1, 17)
    small = {"max_model_len": 32, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 8}
    expected = [states_of(model, prompt)[row] for prompt in prompts]
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(tmp_path, device=gpu.device, dtype="float32", max_num_seqs=4, **small)
        for _ in "captured", "replayed":
            found = embed(llm, prompts, pooling_params=PoolingParams(normalize=False))
            assert abs(found - expected).max() < 2e-3


@pytest.mark.parametrize("name", ["qwen3", "olmo2"])
def test_decoders_pool_their_last_token_through_chunks_and_cache(name, tmp_path, make_llm):
    model = save_headless(tmp_path, name, LLAMA)
    llm = make_llm(tmp_path, dtype="float32", max_num_batched_tokens=24)
    prompts = prompts_of(64, 1, 37)
    expected = np.array([states_of(model, prompt)[-1] for prompt in prompts])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for _ in range(2):
        assert abs(embed(llm, prompts) - expected).max() < 1e-4
    assert llm.embed(prompts[0], use_tqdm=False)[0].num_cached_tokens == 63


def test_a_model_with_a_head_embeds_when_asked(tiny_llama):
    (prompt,) = prompts_of(20)

    async def main():
        options = {"runner": "pooling", "dtype": "float32", "skip_tokenizer_init": True}
        with AsyncLLM(tiny_llama, **options) as llm:
            return await llm.embed(prompt, PoolingParams(normalize=False))

    expected = states_of(AutoModel.from_pretrained(tiny_llama), prompt)[-1]
    assert abs(asyncio.run(main()).outputs.embedding - expected).max() < 2e-3


def test_every_pooling_as_sentence_transformers_saves_it(tmp_path, minilm):
    from sentence_transformers.sentence_transformer import modules

    tokenizer = minilm.get_tokenizer()
    save_headless(tmp_path / "base", "qwen2", LLAMA | {"vocab_size": len(tokenizer)})
    tokenizer.save_pretrained(tmp_path / "base")
    modes = "lasttoken", "mean", "cls", "weightedmean", "max", "mean_sqrt_len_tokens"
    stack = [
        modules.Transformer(str(tmp_path / "base"), max_seq_length=40),
        modules.Pooling(48, modes),
    ]
    library = SentenceTransformer(modules=stack, prompts={"q": "ask: "}, default_prompt_name="q")
    library.save(str(folder := tmp_path / "saved"), create_model_card=False)
    with LLM(folder, dtype="float32") as llm:
        for _ in range(2):  # Nothing may come from the prefix cache.
            ours = embed(llm, TEXTS, truncate_prompt_tokens=-1)
            assert abs(ours - library.encode(TEXTS)).max() < 2e-3

    listed = json.loads((folder / "modules.json").read_text())
    lstm = {"path": "2_LSTM", "type": "sentence_transformers.models.LSTM"}
    (folder / "modules.json").write_text(json.dumps([*listed, lstm]))
    with pytest.raises(ValueError, match="'LSTM' is not implemented"):
        LLM(folder)
