import pytest

from octavo.cli.config_file import flags_from
from octavo.cli.flags import parse
from octavo.cli.serve import Serve


def test_every_kind_of_value_and_the_command_line_wins(tmp_path):
    (path := tmp_path / "serve.yaml").write_text(
        "port: 1\nenforce_eager: true\nenable-prefix-caching: false\ntrust-remote-code: true\n"
        "api-key: -dashed\nserved-model-name: [a, b]\nhf-overrides: {vocab_size: 7}\n"
    )
    given = ["--port=2", "--no-trust-remote-code"]
    serve = parse(Serve, given + flags_from(path, given))
    assert (serve.http.port, serve.http.api_key) == (2, ("-dashed",))
    assert serve.api.served_model_name == ("a", "b")
    assert serve.engine.model.hf_overrides == {"vocab_size": 7}
    assert serve.engine.device.enforce_eager
    assert not (serve.engine.cache.enable_prefix_caching or serve.engine.model.trust_remote_code)


def test_a_key_without_a_value_does_not_leave_the_server_open(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("api-key:\n")
    with pytest.raises(ValueError, match="api-key has no value"):
        flags_from(path, [])


def test_text_that_looks_like_a_number_stays_as_typed(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text("api-key: 012345\nserved-model-name: [1.10]\nmax-model-len: 8_192\n")
    serve = parse(Serve, flags_from(path, []))
    assert (serve.http.api_key, serve.api.served_model_name) == (("012345",), ("1.10",))
    assert serve.engine.model.max_model_len == 8192
