import io
import json
import subprocess
import sys

import pytest
import transformers

from octavo.cli import main
from tests import tiny


def test_help_loads_neither_torch_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "octavo", "generate", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-num-batched-tokens" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tyro" in imported and not {"torch", "transformers"} & imported


def test_generate(capsys):
    main(["generate", "--temperature", "0", "--max-tokens", "20", "What is the capital of France?"])
    assert "Paris" in capsys.readouterr().out


def test_chat_remembers(capsys, monkeypatch):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("My dog is called Rex.\r\n\nWhat is my dog called?\n")
    )
    main(["chat", "--max-tokens", "16"])
    assert "Rex" in capsys.readouterr().out.splitlines()[-1]


def test_chat_goes_on_when_the_context_is_full(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Say hello.\n" * 4))
    main(["chat", "--max-tokens", "4", "--max-model-len", "64"])
    printed = capsys.readouterr()
    assert printed.out.count("Hello") == 4 and "octavo:" not in printed.err


def test_an_error_is_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^octavo: found no config\.json"):
        main(["generate", "--model", str(tmp_path), "Hello"])


def test_so_is_a_request_that_fails_after_it_has_started(tmp_path):
    model = tiny.save_model(tmp_path, transformers.LlamaConfig(**tiny.LLAMA))
    model.model.norm.weight.data.fill_(float("nan"))
    model.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=r"^octavo: .*logits are not finite"):
        main(["bench", "latency", "--model", str(tmp_path), "--skip-tokenizer-init"])


@pytest.mark.parametrize(
    ("benchmark", "figure"),
    [("latency", "median_seconds"), ("throughput", "output_tokens_per_second")],
)
def test_bench(tiny_llama, tmp_path, benchmark, figure):
    saved = tmp_path / "figures.json"
    flags = f"{tiny_llama} --skip-tokenizer-init --output-len 4 --output-json {saved}"
    main(["bench", benchmark, *flags.split(), "--hf-overrides", '{"rms_norm_eps": 0.1}'])
    assert json.loads(saved.read_text())[figure] > 0
