"""What someone who knows vLLM types is either taken or refused with its cure."""

from unittest.mock import Mock

import pytest

import octavo
from octavo import SamplingParams
from octavo.cli import main
from octavo.server.openai.routes.chat import ChatBody
from octavo.server.openai.routes.completions import CompletionBody
from tests import tiny_media


@pytest.fixture
def served(monkeypatch):
    """The engine's, the API's and HTTP's options that some words would start a server with."""
    monkeypatch.setattr("octavo.server.launch.serve", serve := Mock())

    def run(*words):
        main(["serve", *words])
        return serve.call_args.args

    return run


def test_short_flags(served):
    parallel = served("model", "-tp", "2", "-pp=3", "-dp", "4")[0].parallel
    assert (parallel.world_size, parallel.data_parallel_size) == (6, 4)


def test_numbers_with_suffixes(served, capsys):
    flags = "--max-model-len 4k --max-num-batched-tokens 8K --kv-cache-memory-bytes 2G"
    engine = served(*flags.split())[0]
    assert (engine.model.max_model_len, engine.batch.max_num_batched_tokens) == (4000, 8192)
    assert engine.cache.kv_cache_memory_bytes == 2 << 30
    with pytest.raises(SystemExit):
        served("--max-model-len", "long")
    assert "not a whole number" in capsys.readouterr().err


def test_the_version(capsys):
    main(["--version"])
    assert capsys.readouterr().out.strip() == octavo.__version__


@pytest.mark.parametrize("option", ["attention_backend", "distributed_executor_backend"])
def test_a_wrong_choice_lists_the_right_ones(make_llm, option):
    with pytest.raises(ValueError, match=f"{option}='fastest' is not valid: use one of '"):
        make_llm(**{option: "fastest"})


@pytest.mark.parametrize(
    "field",
    ["logprob_token_ids", "repetition_detection", "thinking_token_budget"],
)
@pytest.mark.parametrize("body", [ChatBody, CompletionBody])
def test_a_generation_ignores_no_field_that_would_change_it(body, field):
    with pytest.raises(ValueError, match=f"{field} is not supported"):
        body.read({field: 2})


def test_both_spellings_of_an_adapter(served):
    spelled = '{"name": "b", "path": "x=y", "base_model_name": "model"}'
    api = served("model", "--lora-modules", "a=x=y", spelled)[1]
    assert [(each.name, each.path) for each in api.adapters()] == [("a", "x=y"), ("b", "x=y")]


@pytest.mark.parametrize("flag", ["--lora-modules=a=b", "--allowed-media-domains=example.com"])
def test_a_model_after_a_list_does_not_serve_the_default_one(served, flag):
    with pytest.raises(SystemExit):
        served(*flag.split("=", 1), "gpt2")


def test_limits_of_zero_for_the_other_modalities(make_llm, tiny_llava, tmp_path):
    limits = {"image": 1, "video": 0, "audio": 0}
    make_llm(tiny_llava, limit_mm_per_prompt=limits)
    tiny_media.save_whisper(tmp_path)
    with pytest.raises(ValueError, match="drop limit_mm_per_prompt"):
        make_llm(tmp_path, limit_mm_per_prompt=limits)


def test_beam_search_with_the_other_kind_of_params(make_llm):
    with pytest.raises(ValueError, match="expected BeamSearchParams"):
        make_llm().beam_search({"prompt_token_ids": [5]}, SamplingParams())
