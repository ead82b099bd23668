import json

import pytest

from octavo.cli import Octavo
from octavo.cli.flags import parse, plain_words
from octavo.cli.serve import Serve
from octavo.core.arguments.words import count_of


def test_a_repeated_list_flag_keeps_every_value():
    flags = (
        "--api-key a b --served-model-name x --api_key=-c --lora-modules l=p --api-key d "
        "--allowed-origins http://a --allowed-media-domains a.example --served-model-name y "
        "--lora-modules k=q --allowed-origins http://b --allowed-media-domains b.example"
    )
    serve = parse(Octavo, ["serve", "model", *flags.split()]).command
    assert serve.http.api_key == ("a", "b", "-c", "d")
    assert serve.http.allowed_origins == ("http://a", "http://b")
    assert (serve.api.served_model_name, serve.api.lora_modules) == (("x", "y"), ("l=p", "k=q"))
    assert serve.engine.media.allowed_media_domains == ("a.example", "b.example")


def test_a_list_ends_at_the_next_flag():
    words = ["run-batch", "--served-model-name", "x", "-i", "in", "-o", "out"]
    assert parse(Octavo, words).command.api.served_model_name == ("x",)


def test_another_commands_flag_of_that_name_is_no_list():
    assert parse(Octavo, ["bench", "serve", "--api-key", "a"]).command.benchmark.api_key == "a"


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("--max_num_seqs 4 -tp=2", "--max-num-seqs=4 --tensor-parallel-size=2"),
        ("--enforce-e --no_enable_prefix_cach", "--enforce-eager --no-enable-prefix-caching"),
        ("--enforce-eager=false --enable-lora True m", "--no-enforce-eager --enable-lora m"),
        ("--seed -5 --seed=-6", "--seed=-6"),
        ("--revision None --model None", "--model=None"),
        ("--revision 1.10 --root-path=/a.b_c=d", "--revision=1.10 --root-path=/a.b_c=d"),
        ("-O 2 -O=1 -O3 -cc 3 -ac.backend=FLASH_ATTN m", "m"),
        ("--seed 1 -- --odd", "--seed=1 -- --odd"),
    ],
)
def test_spellings(typed, plain):
    assert plain_words(Serve, typed.split()) == plain.split()


def test_dotted_keys_add_to_json_wherever_it_stands():
    flags = '--hf-overrides.a.b_c 2k --hf-overrides {"a":{"d":1}} --hf_overrides.e+ x,y'
    (word,) = plain_words(Serve, [*flags.split(), "--hf-overrides.e+=z"])
    assert json.loads(word.partition("=")[2]) == {"a": {"d": 1, "b_c": 2000}, "e": ["x", "y", "z"]}


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("--max-num 4", "may mean --max-num-"),
        ("--port --host x", "--port needs a value"),
        ("--port.a 1", "has no keys"),
        ("--enforce-eager=maybe", "is a switch"),
        ("--hf-overrides {a:1}", "not valid JSON"),
        ("--cudagraph-capture-sizes 1 2 gpt2", "name the model first"),
    ],
)
def test_mistakes(typed, cause):
    with pytest.raises(ValueError, match=cause):
        plain_words(Serve, typed.split())


def test_sizes():
    sizes = {"25.6k": 25600, "32K": 32768, "1.5G": 3 << 29, "2t": 2 * 10**12, "8_192": 8192}
    assert {text: count_of(text) for text in sizes} == sizes
    for text in "1.5", "k", "4kb", "":
        with pytest.raises(ValueError, match="not a whole number"):
            count_of(text)
    assert parse(Serve, ["--max-body-bytes", "1M"]).api.max_body_bytes == 1 << 20


def test_every_command_that_loads_a_model_takes_the_engines_flags():
    words = ["bench", "latency", "--swap-space", "4", "--disable-log-stats", "--task", "generate"]
    assert parse(Octavo, words).command.benchmark.engine.model.runner == "generate"
