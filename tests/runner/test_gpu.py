"""The engine on a GPU: a real one if there is one, and otherwise the emulator."""

import random
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from octavo import ops
from octavo.runner import device, runner
from octavo.runner.memory import gpu as gpu_memory
from octavo.runner.sampling import sampler
from octavo.runner.sampling.masks import apply_masks
from tests import tiny
from tests.models import test_experts
from tests.models.test_fallback import OTHERS
from tests.models.test_families import FAMILIES
from tests.ops.harness import EMULATED, GPU_BACKENDS

CONFIGS = FAMILIES | test_experts.FAMILIES | OTHERS
PROMPTS = [tiny.random_prompt(random.Random(n), n) for n in (3, 34)]
SCORED = {"temperature": 0, "logprobs": 2, "prompt_logprobs": 2, "max_tokens": 3}
SMALL = {"max_num_batched_tokens": 28, "max_num_seqs": 4, "num_gpu_blocks_override": 64}


@pytest.fixture(params=GPU_BACKENDS if EMULATED else GPU_BACKENDS[:1], ids=str)
def on_gpu(request, make_llm):
    with request.param.selected() as gpu:
        yield lambda *model, **options: make_llm(*model, device=gpu.device, **SMALL | options)


def errors(llm, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    outputs = tiny.generate(llm, PROMPTS, ignore_eos=True, **SCORED)
    return torch.cat([tiny.logprob_errors(output, model) for output in outputs])


@pytest.mark.parametrize(
    "options",
    [{}, {"enforce_eager": True}, {"max_seq_len_to_capture": 30}, {"attention_backend": "torch"}],
    ids=str,
)
def test_float32_matches_transformers(on_gpu, tiny_llama, options):
    assert errors(on_gpu(dtype="float32", **options), tiny_llama).max() < 2e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_stray_no_further_than_in_transformers(on_gpu, tiny_llama, dtype):
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, PROMPTS[1]["prompt_token_ids"]
    exact, rounded = (
        tiny.reference_logprobs(load(tiny_llama, dtype=each), tokens) for each in ("float32", dtype)
    )
    assert errors(on_gpu(dtype=dtype), tiny_llama).mean() < 1.5 * (exact - rounded).abs().mean()


def test_int8_weights_that_a_cpu_saved_load(on_gpu, make_llm, tiny_llama, tmp_path):
    make_llm(quantization="int8", device="cpu").save_sharded_state(tmp_path)
    saved = errors(on_gpu(tmp_path, load_format="sharded_state"), tiny_llama)
    assert saved.mean() < 2 * errors(on_gpu(quantization="int8"), tiny_llama).mean()


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("on_gpu", GPU_BACKENDS[:1], ids=str, indirect=True)
@pytest.mark.extended
def test_every_family_and_the_fallback(on_gpu, tmp_path, name):
    tiny.save_model(tmp_path, transformers.AutoConfig.for_model(name.split()[0], **CONFIGS[name]))
    assert errors(on_gpu(tmp_path, dtype="float32"), tmp_path).max() < 2e-3
    assert errors(on_gpu(tmp_path, dtype="float16"), tmp_path).median() < 0.02


@pytest.mark.gpu
def test_edited_logits_give_the_tokens_that_a_cpu_gives(make_llm):
    edits = {"logit_bias": {9: 3}, "allowed_token_ids": list(range(2, 99)), "min_tokens": 2}
    edits |= {"repetition_penalty": 1.5, "top_p": 0.9, "top_k": 50, "seed": 1, "max_tokens": 4}

    def tokens(llm):
        return [each.outputs[0].token_ids for each in tiny.generate(llm, PROMPTS, **edits)]

    expected = tokens(make_llm(device="cpu", dtype="float32"))
    with GPU_BACKENDS[0].selected() as gpu:
        assert tokens(make_llm(device=gpu.device, dtype="float32", **SMALL)) == expected


@pytest.mark.gpu
def test_grammar_masks_are_applied_on_the_device():
    logits = torch.zeros(2, 11, device=GPU_BACKENDS[0].device)
    apply_masks(logits, {1: b"\x05"})
    assert logits[0].isfinite().all() and logits[1].isfinite().nonzero().tolist() == [[0], [2]]


def test_an_odd_head_size_falls_back_to_torch(make_llm, tmp_path):
    tiny.save_model(tmp_path, transformers.LlamaConfig(**tiny.LLAMA | {"head_dim": 20}))
    with pytest.warns(UserWarning, match="falls back to torch; native .* not 20"):
        llm = make_llm(tmp_path, dtype="float32", num_gpu_blocks_override=64)
    assert errors(llm, tmp_path).max() < 2e-3


def documented_flash_attn(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *,
    softmax_scale, causal, window_size, softcap, alibi_slopes, block_table,
):  # fmt: skip
    """`flash_attn_varlen_func` as its documentation states it."""
    assert k.shape[1] % 256 == 0 and k.stride(-1) == 1 and causal and window_size == (-1, -1)
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == block_table.dtype == torch.int32
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
    cache = ops.KVCache(k.transpose(1, 2), v.transpose(1, 2))
    sequences = block_table, cu_seqlens_q, cu_seqlens_k.diff()
    options = {"scale": softmax_scale, "soft_cap": softcap, "alibi_slopes": alibi_slopes}
    return ops.reference.attention(q, cache, *sequences, **options)


def test_flash_attn_is_called_as_documented_or_refused(on_gpu, tiny_llama, monkeypatch):
    options = {"attention_backend": "flash_attn", "dtype": "float16"}
    with pytest.raises(ValueError, match="block_size to be a multiple of 256"):
        on_gpu(**options)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(ValueError, match="pip install flash-attn"):
        on_gpu(block_size=256, **options)
    package = SimpleNamespace(flash_attn_varlen_func=documented_flash_attn)
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    assert errors(on_gpu(block_size=256, **options), tiny_llama).mean() < 0.02


def test_the_cache_takes_what_utilization_leaves(on_gpu, monkeypatch):
    def pages(free_at_start, utilization):
        """On a GPU of 1,000 MiB, where the model takes 100 and the reserve 512."""
        answers = iter([free_at_start, free_at_start - 100])
        monkeypatch.setattr(
            gpu_memory, "free_and_total", lambda _: (next(answers) << 20, 1000 << 20)
        )
        llm = on_gpu(gpu_memory_utilization=utilization, num_gpu_blocks_override=None)
        return llm.requests.limits.pages

    assert pages(1000, 0.625) == 13 * 256  # A page is 4 KiB.
    assert pages(620, 1.0) == 8 * 256  # Another program has the rest.
    with pytest.raises(ValueError, match=r"gpu_memory_utilization=0\.5 allows"):
        pages(1000, 0.5)


def test_a_large_card_runs_more_sequences(on_gpu, monkeypatch):
    def sequences(gibibytes, **options):
        monkeypatch.setattr(gpu_memory, "free_and_total", lambda _: (gibibytes << 30,) * 2)
        return on_gpu(**{"max_num_seqs": None} | options).requests.limits.max_sequences

    assert [sequences(69), sequences(70), sequences(70, max_num_seqs=9)] == [256, 1024, 9]
    long = {"hf_overrides": {"max_position_embeddings": 1 << 19}}
    with pytest.raises(ValueError, match=r"max_num_seqs=4096 times max_model_len=524288"):
        sequences(80, max_num_seqs=4096, **long)


def test_a_rank_touches_only_its_own_gpu(monkeypatch):
    probed = []
    monkeypatch.setattr(device, "_gpu_obstacle", probed.append)
    assert device.resolve_device("auto", 3) == device.resolve_device("cuda:1", 2)
    assert probed == [3, 3]


def test_results_are_fetched_with_the_runners_device_current(make_llm, monkeypatch):
    current, fetched = [], []

    @contextmanager
    def working_on(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(runner, "working_on", working_on)
    monkeypatch.setattr(
        sampler, "download", lambda *tensors: lambda: fetched.append(len(current)) or tensors
    )
    tiny.generate(make_llm(device="cpu"), PROMPTS[0], max_tokens=2, ignore_eos=True)
    assert fetched == [1, 1]


@pytest.mark.skipif(ops.build_backend() != "cpu", reason="needs a CPU-only build")
def test_a_gpu_with_a_cpu_build_is_told_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(device, "_present_backend", lambda: "rocm")
    with pytest.warns(UserWarning, match="OCTAVO_BACKEND=rocm pip install"):
        assert device.resolve_device("auto").type == "cpu"
    with pytest.raises(ValueError, match="OCTAVO_BACKEND=rocm pip install"):
        device.resolve_device("cuda:1")
    with pytest.raises(ValueError, match="auto, cpu, cuda or cuda:N"):
        device.resolve_device("tpu")


@pytest.mark.parametrize(
    ("mode", "inputs"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn), ("int4", None)]
)
@pytest.mark.extended
def test_quantised_weights_and_cache(on_gpu, tmp_path, mode, inputs, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    tiny.save_model(tmp_path, transformers.LlamaConfig(**tiny.LLAMA | sizes))
    rounds = inputs and ops.has_scaled_mm(torch.device(GPU_BACKENDS[0].device), inputs)

    def scores():
        llm = on_gpu(
            tmp_path,
            dtype="float16" if rounds else "float32",
            quantization=mode,
            kv_cache_dtype="fp8",
        )
        (output,) = tiny.generate(llm, PROMPTS[1], prompt_logprobs=0, max_tokens=1)
        pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
        return torch.tensor([entries[token].logprob for entries, token in pairs])

    scores()  # The first start has products of its own, to check the kernels.
    quantize = mock.Mock(wraps=ops.gemm.w8a8.quantize)
    products = mock.Mock(wraps=ops.gemm.w8a8.cutlass_scaled_mm)
    monkeypatch.setattr(ops.gemm.w8a8, "quantize", quantize)
    monkeypatch.setattr(ops.gemm.w8a8, "cutlass_scaled_mm", products)
    ours = scores()
    # Of a block's four products, only the one after attention quantises its own inputs.
    alone = [call for call in quantize.call_args_list if "gated" not in call.kwargs]
    assert products.called == bool(rounds) and products.call_count == 4 * len(alone)

    if rounds:  # With every layer quantising for itself.
        monkeypatch.setattr(ops.gemm.w8a8.W8A8Linear, "input_format", None)
        assert torch.equal(scores(), ours)
    else:  # With torch's plain products.
        pack = ops.pack_linear
        monkeypatch.setattr(ops, "pack_linear", lambda w, *a, **k: pack(ops.dequantize(w), *a, **k))
        assert (scores() - ours).abs().median() < 2e-3
