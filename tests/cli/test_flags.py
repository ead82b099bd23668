from octavo.cli import Octavo
from octavo.cli.flags import parse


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
