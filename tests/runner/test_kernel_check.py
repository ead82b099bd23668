"""Kernels made wrong on purpose are replaced at the first start, and the answers stay right."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import transformers

from octavo.ops.runtime import fallbacks
from octavo.ops.runtime.native import _C
from octavo.runner import kernel_check
from tests import emulator, tiny, tiny_hybrids
from tests.models import test_experts

PROMPT = tiny.random_prompt(random.Random(0), 19)
SMALL = {"max_num_batched_tokens": 20, "max_num_seqs": 2, "num_gpu_blocks_override": 8}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def first_start(monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path / "cache"))
    with emulator.SM_90.selected():
        yield
    fallbacks.restore()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    config = transformers.LlamaConfig(**tiny.LLAMA | SIZES | {"num_hidden_layers": 1})
    return folder, tiny.save_model(folder, config)


@pytest.fixture
def error_of(make_llm):
    def measure(folder, model, dtype="float16", **options):
        llm = make_llm(folder, dtype=dtype, **SMALL, **options)
        scored = {"temperature": 0, "logprobs": 1, "prompt_logprobs": 1, "max_tokens": 2}
        (output,) = tiny.generate(llm, PROMPT, ignore_eos=True, **scored)
        return tiny.logprob_errors(output, model).mean()

    return measure


def spoil(monkeypatch, name):
    """Make a kernel's first result wrong."""
    kernel = getattr(_C, name)

    def wrong(out, *rest):
        kernel(out, *rest)
        out.copy_(out.float().roll(1, -1))

    monkeypatch.setattr(_C, name, wrong)


def test_faulty_tensor_cores_give_way_to_the_portable_kernels(error_of, tmp_path, caplog):
    model = test_experts.save(tmp_path, "qwen3_moe", num_hidden_layers=2)
    with emulator.watched(faulty_mma=True):
        with mock.patch.object(kernel_check.KernelCheck, "__call__", return_value=False):
            assert error_of(tmp_path, model) > 0.05
        assert error_of(tmp_path, model) < 0.01
    attention, experts = caplog.messages
    assert "attention (group=3, head_size=16) is wrong" in attention and "portable" in attention
    assert "expert_matmul (plain) is wrong" in experts and "portable" in experts


@pytest.mark.parametrize("name", ["embed", "norm", "rotate_and_cache", "attention", "logprobs"])
def test_plain_torch_is_the_last_resort(error_of, llama, monkeypatch, caplog, name):
    spoil(monkeypatch, name)
    assert error_of(*llama) < 0.01
    (line,) = caplog.messages
    assert f"The kernel {name} " in line and "Using plain torch" in line


@pytest.mark.parametrize(
    ("family", "spoiled", "replaced"),
    [
        ("qwen3_5_text", ["scan", "gate"], {"gated_delta_rule", "gated_norm", "apply_gate"}),
        (
            "nemotron_h",
            ["scan", "causal_conv", "topk_sigmoid"],
            {"mamba2_scan", "causal_conv", "topk_sigmoid"},
        ),
    ],
)
def test_the_kernels_of_hybrids(error_of, tmp_path, monkeypatch, caplog, family, spoiled, replaced):
    model = tiny_hybrids.save(tmp_path, family)
    for name in spoiled:
        spoil(monkeypatch, name)
    assert error_of(tmp_path, model) < 0.01
    assert {line.split()[2] for line in caplog.messages if "Using plain torch" in line} == replaced


@pytest.mark.parametrize(
    ("name", "mode", "successor"),
    [
        ("mixed_matmul", "int4", "unpacking for BLAS"),
        ("unpack", "int4", "mixed_matmul"),
        ("scaled_matmul", "int8", "16-bit inputs"),
        ("norm_and_quantize", "fp8", "16-bit inputs"),
    ],
)
def test_quantised_products(error_of, llama, monkeypatch, caplog, name, mode, successor):
    right = error_of(*llama, quantization=mode)
    monkeypatch.setattr(kernel_check, "_VERSION", 0)
    spoil(monkeypatch, name)
    assert error_of(*llama, quantization=mode) < 1.1 * right
    (line,) = caplog.messages
    assert f"The kernel {name} " in line and f"Using {successor} instead" in line


def test_a_kernel_that_nothing_can_replace_stops_the_start(make_llm, tmp_path, monkeypatch):
    test_experts.save(tmp_path, "mixtral", num_hidden_layers=1)
    monkeypatch.setattr(_C, "expert_matmul", mock.Mock(side_effect=RuntimeError("no such image")))
    with pytest.raises(ValueError, match=r"expert_matmul .* no such image\. Nothing can take"):
        make_llm(tmp_path, dtype="float16", **SMALL)


def test_passes_are_remembered_for_the_device_and_faults_are_not(make_llm, monkeypatch, tmp_path):
    trials = mock.Mock(wraps=kernel_check.fault)
    monkeypatch.setattr(kernel_check, "fault", trials)

    def count():
        trials.reset_mock()
        make_llm(dtype="float16", **SMALL)
        fallbacks.restore()
        return trials.call_count

    everything = count()
    assert everything > 10 and count() == 0
    with replace(emulator.SM_90, processors=4).selected():
        assert count() == everything

    with emulator.SM_90.selected():
        for file in (tmp_path / "cache/kernel-checks").iterdir():
            file.write_text('["nor')
        spoil(monkeypatch, "logprobs")
        assert count() > everything and 0 < count() < everything


def test_a_cache_that_cannot_be_written_costs_only_time(error_of, llama, tmp_path):
    (tmp_path / "cache").touch()
    assert error_of(*llama) < 0.01


def test_a_cpu_keeps_its_own_kernels_meanwhile(make_llm):
    fallbacks.substitute("norm", mock.Mock(side_effect=AssertionError))
    _C.emulate_gpu(0)
    (output,) = tiny.generate(make_llm(), PROMPT, max_tokens=2, ignore_eos=True)
    assert len(output.outputs[0].token_ids) == 2
