"""Quantised files, against files of floats that hold what the format's library dequantises."""

import json
import random
import zlib

import gguf
import numpy as np
import pytest
import torch

from octavo import ops
from octavo.core.options import ModelOptions
from octavo.models.build import build_model
from octavo.models.config.hf import read_config
from octavo.weights.repository import LoadError, Repository
from tests import tiny, tiny_media
from tests.executor.test_layouts import layout
from tests.frontend.inputs.test_lora import LORA, error_with, save_adapter
from tests.ops.harness import GPU_BACKENDS
from tests.ops.weights import block_bytes
from tests.weights.gguf import originals
from tests.weights.gguf.rewriting import TYPES, rewrite
from tests.weights.gguf.test_families import assert_as_expected, cases, logprobs

pytestmark = [
    pytest.mark.usefixtures("threaded_ranks"),
    pytest.mark.filterwarnings("ignore:::peft"),
]

MIXED = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "BF16"
EXACT = {"dtype": "float32"}
CPU = torch.device("cpu")


def quantizing(kinds=MIXED):
    """Gives each matrix one of these types, by its name."""

    def store(name, values):
        is_matrix = values.ndim > 1 and name.endswith(".weight") and "ssm_norm" not in name
        if not is_matrix or values.shape[-1] % 32:
            return values
        choices = [kind for kind in kinds if kind != "BF16" or "_exps" not in name]
        kind = TYPES[choices[zlib.crc32(name.encode()) % len(choices)]]
        noise = np.random.default_rng(0).normal(0, 0.02, values.shape).astype(np.float32)
        return gguf.quants.quantize(values + noise, kind), kind

    return store


def dequantizing(store):
    def dequantized(name, values):
        stored = store(name, values)
        return gguf.quants.dequantize(*stored) if isinstance(stored, tuple) else stored

    return dequantized


def pair(source, folder, store, **changes):
    """A quantised file, and one of floats with the same weights."""
    stores = {"quantized": store, "floats": dequantizing(store)}
    return [
        rewrite(source, folder / n / "model.gguf", store=s, **changes) for n, s in stores.items()
    ]


@cases(originals.DECODERS)
def test_every_family_stays_quantized_and_matches(name, converted, tmp_path, make_llm):
    kinds = ["MXFP4"] if name == "gpt_oss" else MIXED  # Biased experts' gate and up must be alike.
    quantized, floats = pair(converted / name / "model.gguf", tmp_path, quantizing(kinds))
    expected = logprobs(make_llm(floats, **EXACT))
    assert (logprobs(make_llm(quantized, **EXACT)) - expected).abs().max() < 1e-3

    options = ModelOptions(str(quantized), max_model_len=1)
    model = build_model(read_config(Repository(options)), options)
    if name != "olmoe":  # transformers' own experts are floats.
        assert model.weight_bytes(torch.bfloat16, CPU) < quantized.stat().st_size


@cases(["qwen3_5_text", "qwen3_next", "granitemoehybrid", "gpt_oss", "llama", "falcon 40b"])
def test_on_two_ranks_and_saved_for_them(name, converted, tmp_path, make_llm):
    quantized, floats = pair(
        converted / name / "model.gguf", tmp_path, quantizing(["Q8_0", "Q4_0"])
    )
    expected = logprobs(make_llm(floats, **EXACT))
    llm = make_llm(quantized, **EXACT, **layout(2, 1), skip_tokenizer_init=False)
    assert ((found := logprobs(llm)) - expected).abs().max() < 1e-3

    llm.save_sharded_state(tmp_path / "saved")
    settings = {"load_format": "sharded_state", "skip_tokenizer_init": False}
    saved = make_llm(tmp_path / "saved", **EXACT, **layout(2, 1), **settings)
    assert torch.equal(logprobs(saved), found)
    assert saved.get_tokenizer().encode("H\u00e9!") == llm.get_tokenizer().encode("H\u00e9!")


@pytest.mark.extended
def test_a_file_with_a_matrix_of_every_type(converted, tmp_path, make_llm):
    kinds = iter(list(ops.BLOCK_TYPES) * 3)
    wide = {32: 256, 64: 512, 96: 256}
    made = {}

    def store(name, values):
        shape = [wide.get(size, size) for size in values.shape]
        if values.ndim == 1 or "gate_inp" in name:
            return np.resize(values, shape)
        if name not in made:
            kind = next(kinds)
            data = block_bytes(kind, int(np.prod(shape[:-1])), shape[-1]).numpy()
            made[name] = data.reshape(*shape[:-1], -1), TYPES[kind]
        return made[name]

    for family in "llama", "mixtral":
        sizes = {"embedding_length": 256, "feed_forward_length": 256}
        sizes |= {"attention.key_length": 128, "rope.dimension_count": 128}
        settings = {f"llama.{key}": size for key, size in sizes.items()}
        made.clear()
        files = pair(converted / family / "model.gguf", tmp_path / family, store, settings=settings)
        found, expected = (logprobs(make_llm(file, **EXACT)) for file in files)
        assert (found - expected).abs().max() < 1e-3 * expected.abs().max()
    assert len(list(kinds)) <= 2 * len(ops.BLOCK_TYPES)


def test_nvfp4_matrices_take_the_factors_beside_them(converted, tmp_path, make_llm):
    source, factors = converted / "granitemoe/model.gguf", {}

    def store(name, values):
        if values.ndim == 1 or values.shape[-1] != 64 or "gate_inp" in name:
            return values
        factors[name] = np.linspace(0.5, 2, len(values) if values.ndim == 3 else 1, dtype="f")
        torch.manual_seed(zlib.crc32(name.encode()))
        data = block_bytes("NVFP4", values.size // 64, 64).numpy()
        return data.reshape(*values.shape[:-1], -1), TYPES.NVFP4

    def scaled(name, values):
        stored = dequantizing(store)(name, values)
        return (stored.T * factors.get(name, 1)).T.copy()

    floats = rewrite(source, tmp_path / "floats.gguf", store=scaled)
    suffixes = "scale", "input_scale"
    more = {name.replace("weight", suffix): v for name, v in factors.items() for suffix in suffixes}
    quantized = rewrite(source, tmp_path / "quantized.gguf", store=store, more=more)
    found, expected = (logprobs(make_llm(file, **EXACT)) for file in (quantized, floats))
    assert (found - expected).abs().max() < 1e-3


@pytest.mark.extended
def test_a_quantized_projector(converted, tmp_path, make_llm):
    source, found = converted / "qwen2_5_vl images", []
    expected = json.loads((source / "expected.json").read_text())
    prompt = tiny_media.with_images(expected["text"], originals.PICTURE)
    for projector in pair(source / "mmproj.gguf", tmp_path, quantizing(["Q8_0"])):
        options = expected["options"] | {"mmproj": str(projector), "skip_tokenizer_init": False}
        found.append(logprobs(make_llm(source / "model.gguf", **EXACT, **options), prompt))
    assert (found[0] - found[1]).abs().max() < 1e-3
    assert (found[0] - torch.tensor(expected["logprobs"])).abs().max() > 1e-2


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_an_adapter_of_the_original_applies(name, converted, tmp_path, make_llm):
    base, adapter = save_adapter(tmp_path, originals.original(name))

    # Q8_0 holds three levels almost exactly.
    def store(name, values):
        is_matrix = values.ndim == 2 and values.shape[1] % 32 == 0
        return (gguf.quants.quantize(values, TYPES.Q8_0), TYPES.Q8_0) if is_matrix else values

    file = rewrite(converted / name / "model.gguf", tmp_path / "model.gguf", store=store)
    assert error_with(make_llm(file, **LORA), base, adapter) < 1e-2


def test_floats_are_quantized_at_load_and_blocks_are_not(converted, tmp_path, make_llm):
    quantized, floats = pair(converted / "llama/model.gguf", tmp_path, quantizing(["Q8_0"]))
    expected = logprobs(make_llm(floats, quantization="gguf", load_format="gguf", **EXACT))
    error = (logprobs(make_llm(floats, quantization="int4")) - expected).abs().mean()
    assert 0.01 < error < 0.5
    assert (logprobs(make_llm(quantized, quantization="gguf")) - expected).abs().mean() < error
    assert logprobs(make_llm(quantized, load_format="dummy")).isfinite().all()
    with pytest.raises(LoadError, match="already quantised with gguf"):
        make_llm(quantized, quantization="int8")


def test_on_two_stages_and_through_transformers(converted, make_llm):
    assert_as_expected(converted / "qwen3", make_llm, **layout(1, 2))
    assert_as_expected(converted / "qwen3", make_llm, model_impl="transformers")


def test_a_gguf_drafts_for_another(converted, tmp_path, make_llm):
    quantized, floats = pair(converted / "llama/model.gguf", tmp_path, quantizing(["Q8_0"]))
    prompt = tiny.random_prompt(random.Random(0), 9)
    drafting = {"speculative_config": {"model": str(quantized), "num_speculative_tokens": 3}}
    answers = (
        tiny.generate(make_llm(floats, **options), prompt, temperature=0)[0].outputs[0].token_ids
        for options in ({}, drafting)
    )
    assert next(answers) == next(answers)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.gpu
def test_on_a_gpu(name, converted, tmp_path, make_llm):
    quantized, floats = pair(converted / name / "model.gguf", tmp_path, quantizing())
    expected = logprobs(make_llm(floats, **EXACT, device="cpu"))
    with GPU_BACKENDS[0].selected() as gpu:
        small = {"max_num_seqs": 2, "num_gpu_blocks_override": 64}
        llm = make_llm(quantized, **EXACT, device=gpu.device, **small)
        assert (logprobs(llm) - expected).abs().max() < 1e-3
