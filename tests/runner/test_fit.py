"""A model that cannot fit in memory is refused, and none of its weights is downloaded."""

import re
import shutil
import subprocess
import sys

import pytest
import transformers

from octavo import LLM
from tests import tiny
from tests.hub import serving

MIB = 1 << 20


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def refusal(hub, monkeypatch, threaded_ranks):
    def refusal(model, container_mib, **options):
        headroom = [int(container_mib * MIB)]
        monkeypatch.setattr("octavo.core.system.cgroups.memory_headroom", lambda *_: headroom)
        with pytest.raises(ValueError, match="the weights of") as error:
            LLM(model, device="cpu", skip_tokenizer_init=True, **options)
        assert not [path for path in hub.requests if path.endswith((".gguf", ".safetensors"))]
        return str(error.value)

    return refusal


@pytest.mark.parametrize(
    ("free", "options", "cure"),
    [
        (200, {}, r"need 224\.\d+ MiB, and 200.00 MiB .* fit as quantization='int8', in 11[234]\."),
        (200, {"tensor_parallel_size": 2}, r"need 225\..* fit as quantization='int8'"),
        (100, {}, "container's limit. It would fit as quantization='int4'"),
        (100, {"quantization": "int8"}, "fit as quantization='int4'"),
        (50, {}, "Even as quantization='int4' it takes 7.* Use a smaller model"),
    ],
)
def test_a_float_model(hub, refusal, tiny_llama, tmp_path, free, options, cure):
    """It has 4 * (4 * 1024 ** 2 + 3 * 1024 * 8192) weights in its blocks: 112 Mi."""
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    transformers.LlamaConfig(**tiny.LLAMA | sizes, dtype="bfloat16").save_pretrained(folder)
    hub.push("acme/model", folder)
    assert re.search(cure, refusal("acme/model", free, **options))


def test_a_gguf_repository(hub, refusal, tmp_path):
    (folder := tmp_path / "model").mkdir()
    files = {"Q8_0-00001-of-00002": 2, "Q8_0-00002-of-00002": 2, "Q6_K": 3, "Q4_K_M": 2, "Q2_K": 1}
    for name, size in files.items():
        (folder / f"model-{name}.gguf").write_bytes(bytes(size * MIB))
    hub.push("acme/model", folder)
    assert refusal("acme/model:Q8_0", 3) == (
        "the weights of acme/model:Q8_0 need 4.00 MiB, and 3.00 MiB of memory is free within the "
        "container's limit. It would fit as acme/model:Q4_K_M, in 2.00 MiB."
    )
    assert "Even as acme/model:Q2_K" in refusal("acme/model", 0.5)


def test_the_server_refuses_a_gguf_file_before_it_starts_an_engine(tmp_path):
    with (file := tmp_path / "huge.gguf").open("wb") as sparse:
        sparse.truncate(1 << 42)
    command = [sys.executable, "-m", "octavo", "serve", str(file), "--port", "0", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert re.fullmatch(r"octavo: the weights of \S+ need 4096.00 GiB, and .*\n", result.stderr)
