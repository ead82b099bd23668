"""Every row of the table of vLLM's arguments, by kind, as a flag and as a keyword."""

import json
import re
from dataclasses import fields
from pathlib import Path

import pytest

from octavo import EngineArgs
from octavo.cli.flags import plain_words
from octavo.cli.serve import Serve
from octavo.core.arguments.environment import ENVIRONMENT
from octavo.core.arguments.resolution import OFFLINE, SERVING, Resolution
from octavo.core.arguments.rows import refused
from octavo.core.arguments.shapes import SHORT_FLAGS, flag_of
from octavo.core.arguments.values import VALUES
from octavo.core.options import EngineOptions
from octavo.server.options import ApiOptions, HttpOptions

ENGINE_OPTIONS = set(EngineOptions().keywords())
OPTIONS = ENGINE_OPTIONS | {f.name for c in (ApiOptions, HttpOptions, Serve) for f in fields(c)}


def examples(table, kind, options=OPTIONS):
    """A value for each case of a kind, which no earlier case of its row takes."""
    for name, row in table.items():
        taken = []
        for case in row.cases:
            if case.option and case.option.partition(".")[0] not in options:
                continue
            others = [True, False] if isinstance(row.default, bool) else [7]
            others = [["7"]] if isinstance(row.default, list) else others
            values = [each for each in case.values or others if each not in taken]
            taken += values
            yield from ((name, value, case) for value in values if case.kind == kind)


def as_words(name, value):
    whole, dot, key = name.partition(".")
    flag = flag_of(whole) + dot + key
    if value == ["7"]:
        return [flag, "7"]
    return [f"{flag}={value if isinstance(value, str) else json.dumps(value)}"]


def as_keyword(name, value):
    whole, _, key = name.partition(".")
    return {whole: {key: value} if key else value}


def test_every_flag_of_vllm_is_an_option_or_has_a_row():
    for line in Path(__file__).with_name("flags.txt").read_text().splitlines()[1:]:
        full, *others = line.split()
        for flag in full, *others:
            if flag.startswith("--"):
                assert flag[2:].replace("-", "_") in OPTIONS | SERVING.keys()
            else:
                assert flag_of(SHORT_FLAGS[flag]) == full


def test_an_option_of_octavo_has_no_row():
    """When Octavo gains one of vLLM's options, delete its row from octavo/core/arguments."""
    assert not OPTIONS & {name.partition(".")[0] for name in SERVING}
    assert not ENGINE_OPTIONS & {name.partition(".")[0] for name in OFFLINE}
    assert VALUES.keys() <= OPTIONS


def test_a_value_that_an_option_takes_has_no_case():
    for name in VALUES.keys() & ENGINE_OPTIONS - {"quantization"}:  # The loader checks that one.
        group = next(type(g) for g in vars(EngineOptions()).values() if hasattr(g, name))
        for value in (value for case in VALUES[name].cases for value in case.values):
            with pytest.raises(ValueError, match=name):
                group(**{name: value})


def test_an_option_wins_over_a_row():
    resolution = Resolution({"novelty"}, refused("No.", novelty=None))
    resolution.add({"novelty": 3})
    assert resolution.finish() == {"novelty": 3}


def test_accepted_arguments_set_nothing_and_are_logged(caplog):
    for name, value, _ in examples(SERVING | VALUES, "accepted"):
        caplog.clear()
        assert plain_words(Serve, ["model", *as_words(name, value)]) == ["model"], name
        assert as_words(name, value)[0].split("=")[0] in caplog.text
    for name, value, _ in examples(OFFLINE, "accepted", ENGINE_OPTIONS):
        caplog.clear()
        resolution = Resolution(ENGINE_OPTIONS, OFFLINE)
        resolution.add(as_keyword(name, value))
        assert not resolution.finish() and name in caplog.text


def test_refused_arguments_name_their_cure():
    for name, value, case in examples(SERVING | VALUES, "refused"):
        with pytest.raises(ValueError, match=re.escape(case.note)):
            plain_words(Serve, ["model", *as_words(name, value)])
    for name, value, case in examples(OFFLINE, "refused", ENGINE_OPTIONS):
        with pytest.raises(ValueError, match=f"^{name}.*{re.escape(case.note)}"):
            EngineArgs(**as_keyword(name, value))


def test_honoured_arguments_set_their_option():
    for name, value, case in examples(SERVING | VALUES, "honoured"):
        option, _, key = case.option.partition(".")
        word, _ = plain_words(Serve, ["model", *as_words(name, value)])
        setting = json.dumps({key: case.setting(value)}) if key else case.setting(value)
        assert option in OPTIONS
        assert word == flag_of(option) + ("" if setting is True else f"={setting}")


@pytest.mark.parametrize("kind", ["honoured", "accepted", "refused"])
def test_variables(kind, monkeypatch, caplog):
    for name, value, case in examples(ENVIRONMENT, kind):
        with monkeypatch.context() as patch:
            patch.setenv(name, str(value))
            if kind == "refused":
                with pytest.raises(ValueError, match=f"{name}.*{re.escape(case.note)}"):
                    plain_words(Serve, [])
                continue
            words = set(plain_words(Serve, ["--enable-lora"])) - {"--enable-lora"}
        flags = [word.partition("=")[0] for word in words]
        assert flags == [flag_of(case.option)] if case.option else not flags and name in caplog.text


def test_a_flag_outranks_the_file_and_both_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_HOST", "0.0.0.0")
    (path := tmp_path / "serve.yaml").write_text("host: '::'\nheadless: true\n")
    config = [f"--config={path}", "--no-headless"]
    for words, host in ([], "0.0.0.0"), (config, "::"), ([*config, "--host=::1"], "::1"):
        assert f"--host={host}" in plain_words(Serve, words)


def test_one_line_lists_all_that_changes_nothing(caplog, monkeypatch):
    monkeypatch.setenv("VLLM_PORT", "tcp://10.0.0.1:8000")  # As Kubernetes sets it.
    monkeypatch.setenv("VLLM_API_KEY", "hush")
    plain_words(Serve, ["--swap-space", "4", "--max-model-len", "-1", "-O3"])
    (line,) = caplog.messages
    assert line.endswith(": --swap-space, --max-model-len=-1, --optimization-level, VLLM_PORT")


def test_all_refusals_come_at_once():
    with pytest.raises(ValueError) as refusal:
        plain_words(Serve, ["--uds", "/run/s", "--max-modle-len", "8", "--enable-chunked-prefil1"])
    first, second, third = str(refusal.value).splitlines()
    assert first.startswith("--uds is not supported.")
    assert second.endswith("did you mean --max-model-len?")
    assert third.endswith("did you mean --enable-chunked-prefill?")


@pytest.mark.parametrize(
    "name",
    [
        "middleware",
        "disable_sliding_window",
        "masked_token_ids",
        "logits_processors",
        "hf_config_path",
        "watermark_config",
        "trust_request_chat_template",
        "allowed_methods",
        "allowed_headers",
        "uds",
        "enable_ssl_refresh",
        "chat_template_content_format",
        "mamba_ssm_cache_dtype",
        "pooler_config",
    ],
)
def test_what_changes_answers_or_security_is_never_ignored(name):
    assert name in OPTIONS or SERVING[name].cases[-1].kind == "refused"


def test_two_arguments_cannot_disagree():
    with pytest.raises(ValueError, match="different values"):
        EngineArgs(task="embed", runner="generate")
    with pytest.raises(ValueError, match="different values"):
        EngineArgs(limit_mm_per_prompt={"image": 2}, language_model_only=True)
    args = EngineArgs(limit_mm_per_prompt={"video": 0}, language_model_only=True)
    assert args.limit_mm_per_prompt == {"video": 0, "image": 0}
