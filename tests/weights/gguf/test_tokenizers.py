"""The tokenizers that are rebuilt from GGUF vocabularies, against llama.cpp's ids."""

import json
import lzma
from pathlib import Path

import pytest

from octavo.core.options import FrontendOptions, ModelOptions
from octavo.frontend.tokenization.gguf.pipeline import build_pipeline
from octavo.frontend.tokenization.gguf.splitting import SPLITTINGS
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.weights.gguf.header import whole_metadata
from octavo.weights.repository import LoadError
from tests import tiny_media
from tests.weights.gguf import vocabularies
from tests.weights.gguf.rewriting import rewrite

RECORD = json.loads(lzma.decompress(vocabularies.RECORD.read_bytes()))
VARIANTS = vocabularies.variants(RECORD["vocabularies"])
TEXTS = RECORD["texts"]


def keyed(settings):
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def encoded(metadata, texts, enclosed=True):
    pipeline, _ = build_pipeline(metadata, "file")
    return [pipeline.encode(text, add_special_tokens=enclosed).ids for text in texts]


@pytest.fixture
def with_vocabulary(converted, tmp_path):
    """Gives the tokenizer of a model's file that has these settings."""

    def load(name, more=None, **options):
        stale = dict.fromkeys(["add_bos_token", "add_eos_token", "padding_token_id"])
        settings = keyed(stale | VARIANTS[name]) | (more or {})
        file = rewrite(converted / "qwen3/model.gguf", tmp_path / "model.gguf", settings)
        return Tokenizer.load(ModelOptions(str(file)), FrontendOptions(**options))

    return load


def test_every_kind_and_every_pre_gives_llama_cpps_ids():
    assert VARIANTS.keys() == RECORD["ids"].keys()
    wrong = [n for n, each in VARIANTS.items() if encoded(keyed(each), TEXTS) != RECORD["ids"][n]]
    assert not wrong


def test_the_texts_tell_the_splittings_apart():
    ids = {SPLITTINGS[pre]: json.dumps(RECORD["ids"][f"gpt2 {pre}"]) for pre in SPLITTINGS}
    assert len(set(ids.values())) == len(ids)


@pytest.mark.parametrize(
    "name", ["gpt2 llama-bpe", "llama", "llama unprefixed", "gemma4", "bert", "t5"]
)
def test_a_loaded_tokenizer_gives_them_too_and_decodes(name, with_vocabulary):
    tokenizer = with_vocabulary(name)
    assert [tokenizer.encode(text) for text in TEXTS] == RECORD["ids"][name]
    if name in ("bert", "t5"):  # These lose some of a text.
        return
    for text in (each for each in TEXTS if "s>" not in each and "<tool>" not in each):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert tokenizer.decode(ids) == text
        opening = " " if name == "llama" and text else ""
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == opening + text


def test_only_control_tokens_are_special_and_padding_is_no_text(with_vocabulary):
    settings = VARIANTS["gpt2"]
    padded = {"tokens": [*settings["tokens"], "[PAD]"], "token_type": [*settings["token_type"], 5]}
    tokenizer = with_vocabulary("gpt2", keyed(padded))
    assert tokenizer.special_ids == {0, 1, 2}
    assert tokenizer.added[3] == "<tool>"
    assert tokenizer.token_bytes(len(settings["tokens"])) == b""


def test_a_vocabulary_without_real_scores_merges_by_its_ids():
    settings = VARIANTS["llama"]
    by_id, alike = (
        [score(i) for i in range(len(settings["tokens"]))]
        for score in (int.__neg__, lambda _: -1000)
    )
    found, expected = (
        encoded(keyed(settings | {"scores": each}), TEXTS) for each in (alike, by_id)
    )
    assert found == expected


def test_a_pair_for_bert_has_two_types(with_vocabulary):
    pair = with_vocabulary("bert").original()("a", "a", return_token_type_ids=True)
    a = pair["input_ids"][1]
    assert (pair["input_ids"], pair["token_type_ids"]) == ([1, a, 2, a, 2], [0, 0, 0, 1, 1])


def test_chat_templates_by_name_know_the_tokens(with_vocabulary):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    }
    templates |= {
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
    }
    hf, messages = with_vocabulary("llama", templates).hf, [{"role": "user", "content": "Hi"}]
    assert hf.apply_chat_template(messages, tokenize=False) == "<s>Hi</s>"
    assert hf.apply_chat_template(messages, tools=[{"name": "f"}], tokenize=False) == "<s>tools"
    plain = with_vocabulary("gpt2", templates).hf  # It starts no text with a token.
    assert plain.apply_chat_template(messages, tools=[{"name": "f"}], tokenize=False) == "tools"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pre": "new-2027"}, "has the pre-tokenizer 'new-2027'"),
        ({"model": "rwkv"}, "has the tokenizer 'rwkv'"),
        ({"model": "t5", "scores": None}, "vocabulary of .* is damaged"),
    ],
)
def test_another_tokenizer_is_refused_by_name_and_can_be_replaced(
    settings, message, with_vocabulary, tmp_path
):
    with pytest.raises(LoadError, match=f"{message}.*tokenizer="):
        with_vocabulary("gpt2", keyed(settings))
    (own := tiny_media.byte_tokenizer()).save_pretrained(tmp_path)
    replaced = with_vocabulary("gpt2", keyed(settings), tokenizer=str(tmp_path))
    assert replaced.encode("Hello") == own.encode("Hello")


@pytest.mark.slow
def test_published_vocabularies_give_the_ids_in_llama_cpps_tests(llama_cpp):
    expectations = sorted(Path(llama_cpp, "models").glob("*.gguf.out"))
    assert len(expectations) >= 15
    for path in expectations:
        parting = "\n__ggml_vocab_test__\n"
        texts = path.with_suffix(".inp").read_text().removesuffix(parting).split(parting)
        expected = [list(map(int, line.split())) for line in path.read_text().splitlines()]
        metadata = whole_metadata(path.with_suffix("").read_bytes(), path)
        assert encoded(metadata, texts, enclosed=False) == expected, path.name


@pytest.mark.slow
def test_published_vocabularies_give_libllamas_ids(llama_cpp, tmp_path):
    # See the guide for where llama.cpp departs from a model's own tokenizer around `</s>`.
    texts = [text for text in vocabularies.awkward_texts(1000) if "</s>" not in text]
    peer = vocabularies.LlamaCpp(llama_cpp, tmp_path)
    for path in sorted(Path(llama_cpp, "models").glob("*.gguf")):
        metadata = whole_metadata(path.read_bytes(), path)
        assert encoded(metadata, texts) == peer.encode(path, texts), path.name
