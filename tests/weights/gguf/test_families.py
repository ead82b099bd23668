"""Every family as llama.cpp converts it, against transformers on the original."""

import json
import shutil
import subprocess

import pytest
import torch

from octavo.weights.gguf.architectures import ARCHITECTURES
from octavo.weights.gguf.file import GgufFile
from tests import tiny, tiny_media
from tests.weights.gguf import originals, written
from tests.weights.gguf.originals import NAMES, PROMPT

# One for each thing that the converter does to tensors.
QUICK = {"llama 3", "qwen3_moe", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "bert"}
QUICK |= {"qwen3_next", "qwen3_5_text", "granitemoehybrid", "qwen3_vl images"}


def cases(names):
    marks = {name: () if name in QUICK else pytest.mark.extended for name in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


def logprobs(llm, prompt=None):
    """Of each of the prompt's tokens after the first."""
    prompt = prompt or {"prompt_token_ids": PROMPT}
    (output,) = tiny.generate(llm, prompt, prompt_logprobs=0, max_tokens=1)
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return torch.tensor([entries[token].logprob for token, entries in pairs])


def assert_as_expected(folder, make_llm, tolerance=1e-3, **options):
    expected = json.loads((folder / "expected.json").read_text())
    options |= expected.get("options", {}) | {"skip_tokenizer_init": "text" not in expected}
    llm = make_llm(folder / "model.gguf", dtype="float32", **options)
    if "embedding" in expected:
        (output,) = llm.embed({"prompt_token_ids": PROMPT}, use_tqdm=False)
        assert output.outputs.embedding == pytest.approx(expected["embedding"], abs=tolerance / 100)
        return
    if "score" in expected:
        (output,) = llm.classify({"prompt_token_ids": PROMPT}, use_tqdm=False)
        assert output.outputs.probs == pytest.approx([expected["score"]], abs=tolerance / 4)
        return
    prompt = "text" in expected and tiny_media.with_images(expected["text"], originals.PICTURE)
    assert logprobs(llm, prompt).tolist() == pytest.approx(expected["logprobs"], abs=tolerance)


@cases(NAMES)
def test_matches_transformers_on_the_original(name, converted, make_llm):
    assert_as_expected(converted / name, make_llm)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_with_expert_parallelism(name, converted, make_llm, threaded_ranks):
    assert_as_expected(
        converted / name, make_llm, data_parallel_size=2, enable_expert_parallel=True
    )


@pytest.mark.slow
def test_the_files_of_todays_converter_match_too(llama_cpp, tmp_path, make_llm):
    originals.convert(llama_cpp, tmp_path)
    for name in NAMES:
        assert_as_expected(tmp_path / name, make_llm)


@pytest.mark.slow
def test_files_that_llama_quantize_has_rewritten_match_too(
    llama_cpp, converted, tmp_path, make_llm
):
    """It drops axes of size 1. Q8_0 rounds only the scales of the originals' three levels."""
    for name in (*originals.DECODERS, *originals.ENCODERS, *originals.RERANKERS):
        folder = shutil.copytree(converted / name, tmp_path / name)
        files = converted / name / "model.gguf", folder / "model.gguf"
        command = [f"{llama_cpp}/build/bin/llama-quantize", *files, "Q8_0", "1"]
        subprocess.run(command, check=True, capture_output=True)
        assert_as_expected(folder, make_llm, tolerance=2e-2)


def test_every_architecture_has_a_file(converted):
    tested = {GgufFile([converted / name / "model.gguf"]).architecture for name in NAMES}
    assert tested | written.ARCHITECTURES == ARCHITECTURES.keys()
