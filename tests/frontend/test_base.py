"""What the frontend does before it starts an engine."""

import pytest

from octavo import LLM
from tests.hub import serving

NGRAMS = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 1 << 20}, "positions that the model has"),
        ({"runner": "pooling", "speculative_config": NGRAMS}, "nothing to draft"),
        ({"mm_processor_kwargs": {"size": 8}}, "for models that take images"),
        ({"override_generation_config": {"guidance_scale": 2}}, "guidance_scale=2"),
        ({"enable_lora": True, "model_impl": "transformers"}, "enable_lora"),
    ],
)
def test_a_refusal_comes_before_any_weight_is_downloaded(
    options, message, tiny_llama, tmp_path, monkeypatch
):
    with serving(monkeypatch, tmp_path) as hub:
        hub.push("acme/model", tiny_llama)
        with pytest.raises(ValueError, match=message):
            LLM("acme/model", skip_tokenizer_init=True, **options)
    assert any(path.endswith("/config.json") for path in hub.requests)
    assert not any(".safetensors" in path for path in hub.requests)
