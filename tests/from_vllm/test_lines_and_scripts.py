"""Launch lines and scripts as people write them for vLLM, with that one word changed.

The models that they name are links, in the working folder, to small random models.
"""

import re
import shlex
from pathlib import Path

import pytest
import transformers
import yaml

from octavo.cli import main
from octavo.frontend.base import Frontend
from tests import tiny, tiny_media
from tests.frontend.inputs.test_lora import save_adapter

HERE = Path(__file__).parent
LINES = re.findall(r"^([^#\n].*)  # (.*)", (HERE / "launch_lines.sh").read_text(), re.M)
SCRIPTS = sorted(HERE.glob("scripts/*.py"))
CONFIG = """\
model: meta-llama/Llama-3.1-8B-Instruct
host: "127.0.0.1"
port: 6379
uvicorn-log-level: "warning"
tensor_parallel_size: 4
served-model-name:
  - llama
  - gpt-4o
compilation-config:
  pass_config: {fuse_allreduce_rms: true}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_llava):
    folder = tmp_path_factory.mktemp("users")
    tokenizer = tiny_media.byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder / "tiny")
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 256}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 32768}
    model = tiny.save_model(folder / "tiny", transformers.LlamaConfig(**tiny.LLAMA | sizes))
    save_adapter(folder / "adapter", model, target_modules=["q_proj"])
    (folder / "template.jinja").write_text(tokenizer.chat_template)
    (folder / "config.yaml").write_text(CONFIG)
    tokenizer.save_pretrained(folder / "experts")
    transformers.MixtralConfig(**tiny.LLAMA | sizes, num_local_experts=16).save_pretrained(
        folder / "experts"
    )
    texts = [*(line for line, _ in LINES), *(script.read_text() for script in SCRIPTS)]
    for name in set(re.findall(r"[\w-]+/[\w.-]+", " ".join(texts))):
        (folder / name).parent.mkdir(exist_ok=True)
        target = folder / ("experts" if name.endswith(("A3B", "-V3")) else "tiny")
        (folder / name).symlink_to(tiny_llava if "llava" in name else target)
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_TOKEN", "")  # So that what --hf-token sets is undone.


def dry_run(capsys, *words):
    main(["serve", *words, "--dry-run"])
    return capsys.readouterr().out


def test_there_are_enough():
    assert len(LINES) >= 40 and len(SCRIPTS) >= 15


@pytest.mark.parametrize(("line", "expected"), LINES, ids=map(str, range(1, len(LINES) + 1)))
@pytest.mark.extended
def test_a_launch_line(line, expected, monkeypatch, capsys):
    variables, flags = map(shlex.split, line.split("vllm serve"))
    for variable in variables:
        monkeypatch.setenv(*variable.split("="))
    if not expected.startswith("{"):
        with pytest.raises(SystemExit, match=expected):
            dry_run(capsys, *flags)
    else:
        settings = yaml.safe_load(dry_run(capsys, *flags))
        assert settings.pop("model") in line + CONFIG
        assert settings == yaml.safe_load(expected)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
@pytest.mark.extended
def test_a_script(script, monkeypatch, request):
    def open_until_the_end(self, options, open=Frontend._open):
        open(self, options)
        request.addfinalizer(self.close)

    monkeypatch.setattr(Frontend, "_open", open_until_the_end)
    code = re.sub(r"\bvllm\b", "octavo", script.read_text())
    exec(compile(code, script, "exec"), {"__name__": "__main__"})


def test_a_dry_run_prints_a_config_without_secrets_and_reads_no_weights(capsys, tmp_path):
    for path in Path("tiny").glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    flags = "--api-key hush --hf-token hush --max-model-len 1k --served-model-name 1.10 b"
    printed = dry_run(capsys, str(tmp_path), *flags.split())
    assert "bfloat16, 1000 tokens" in printed and "1 API key" in printed and "hush" not in printed
    (saved := tmp_path / "saved.yaml").write_text(printed)
    assert dry_run(capsys, "--config", str(saved), "--api-key", "hush") == printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-model-len 1M", "beyond the 32768 positions"),
        ("-tp 3", "tensor_parallel_size"),
        ("--chat-template missing.jinja", "missing.jinja"),
        ("--lora-modules a=adapter", "enable_lora"),
        ("--ssl-certfile missing.pem", "a certificate and its key"),
    ],
)
def test_a_dry_run_fails_as_the_start_would(capsys, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        dry_run(capsys, "tiny", *flags.split())
