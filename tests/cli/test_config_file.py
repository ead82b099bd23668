import pytest

from octavo.cli.config_file import flags_from
from octavo.cli.flags import parse
from octavo.cli.serve import Serve
from octavo.core.options import EngineOptions


def test_every_kind_of_value_and_the_command_line_wins(tmp_path):
    (path := tmp_path / "serve.yaml").write_text(
        "port: 1\nenforce_eager: true\nenable-prefix-caching: false\ntrust-remote-code: true\n"
        "api-key: -dashed\nserved-model-name: [a, b]\nhf-overrides: {vocab_size: 7}\n"
    )
    given = ["--port=2", "--no-trust-remote-code"]
    serve = parse(Serve, [*given, f"--config={path}"])
    assert (serve.http.port, serve.http.api_key) == (2, ("-dashed",))
    assert serve.api.served_model_name == ("a", "b")
    assert serve.engine.model.hf_overrides == {"vocab_size": 7}
    assert serve.engine.device.enforce_eager
    assert not (serve.engine.cache.enable_prefix_caching or serve.engine.model.trust_remote_code)


def test_a_key_without_a_value_does_not_leave_the_server_open(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("api-key:\n")
    with pytest.raises(ValueError, match="api-key has no value"):
        flags_from(path)


def test_text_that_looks_like_a_number_stays_as_typed(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text("api-key: 012345\nserved-model-name: [1.10]\nmax-model-len: 8_192\n")
    serve = parse(Serve, ["--config", str(path)])
    assert (serve.http.api_key, serve.api.served_model_name) == (("012345",), ("1.10",))
    assert serve.engine.model.max_model_len == 8192


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_and_templates_save_it(tmp_path, encoding):
    text = """\
---
# Modèle
model: ignored

--tensor_parallel_size: 2  # A comment
enforce-eager: yes
no-enable-prefix-caching: True
enable-chunked-prefill: false
quantization: null
max-model-len: 8k
allowed-methods: ["*"]
hf-overrides: '{"a": 1}'
limit-mm-per-prompt.image: 2
lora-modules:
  - {name: a, path: b}
  - c=d
"""
    (path := tmp_path / "serve.yml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    serve = parse(Serve, ["named", "--config", str(path)])
    expected = EngineOptions.from_keywords(
        tensor_parallel_size=2,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=8000,
        hf_overrides={"a": 1},
        limit_mm_per_prompt={"image": 2},
    )
    assert (serve.model_tag, serve.engine) == ("named", expected)
    assert [(each.name, each.path) for each in serve.api.adapters()] == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize("value", ["null", "~", "[]", "''"])
def test_no_kind_of_empty_key_leaves_the_server_open(tmp_path, value):
    (path := tmp_path / "serve.yaml").write_text(f"api_key: {value}\n")
    with pytest.raises((ValueError, SystemExit)):
        parse(Serve, ["--config", str(path)])
