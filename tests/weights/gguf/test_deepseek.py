"""The architectures whose experts are chosen by sigmoids, against transformers on the original."""

from functools import cache

import gguf
import pytest

from octavo.weights.gguf.architectures import ARCHITECTURES, check_architecture
from octavo.weights.gguf.errors import GgufError
from octavo.weights.repository import LoadError
from tests.executor.test_layouts import layout
from tests.weights.gguf import written
from tests.weights.gguf.rewriting import rewrite
from tests.weights.gguf.test_families import logprobs
from tests.weights.gguf.test_quantized import EXACT, pair, quantizing


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    return cache(lambda name: written.write(name, tmp_path_factory.mktemp("written")))


@pytest.mark.parametrize("name", written.MODELS)
def test_matches_transformers_on_the_original(name, write, make_llm):
    file, expected = write(name)
    assert (logprobs(make_llm(file, model_impl="octavo", **EXACT)) - expected).abs().max() < 1e-3


@pytest.mark.extended
@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v3 unsplit", "glm4_moe", "minimax_m2"])
def test_quantized_on_two_ranks(name, write, tmp_path, make_llm, threaded_ranks):
    quantized, floats = pair(write(name)[0], tmp_path, quantizing())
    found = logprobs(make_llm(quantized, **EXACT, **layout(2, 1)))
    assert (found - logprobs(make_llm(floats, **EXACT))).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("settings", "bias", "named"),
    [
        ({"deepseek2.expert_gating_func": 1}, True, "DeepSeek-V2"),
        ({"deepseek2.expert_gating_func": None}, False, "DeepSeek-V2"),
        ({"deepseek2.attention.temperature_scale": 0.1}, True, "Mistral Large 3"),
    ],
)
def test_other_models_of_the_same_architecture_are_refused(
    settings, bias, named, write, tmp_path, make_llm
):
    def store(name, values):
        return values if bias or "exp_probs_b" not in name else None

    file = rewrite(write("deepseek_v3")[0], tmp_path / "model.gguf", settings, store)
    with pytest.raises(LoadError, match=f"^.* is a deepseek2 .*{named}.*$"):
        make_llm(file)


def test_every_other_architecture_of_the_format_is_named_in_one_line():
    for name in set(gguf.MODEL_ARCH_NAMES.values()) - ARCHITECTURES.keys() - {"clip"}:
        with pytest.raises(GgufError, match=f"^model.gguf has the architecture '{name}'.*$"):
            check_architecture(name, "model.gguf")
