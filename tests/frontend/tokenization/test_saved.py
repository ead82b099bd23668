"""A tokenizer from the cache, against `AutoTokenizer`."""

import json
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from transformers import AutoTokenizer

from octavo.core.options import FrontendOptions, ModelOptions
from octavo.frontend.inputs.chat import Chat
from octavo.frontend.tokenization import loading
from octavo.frontend.tokenization.saved import SavedTokenizer, template_settings
from octavo.frontend.tokenization.tokenizer import Tokenizer
from tests import tiny, tiny_media
from tests.frontend.inputs.test_templates import ASK, FUNCTIONS, OSLO, TEMPLATES, calls, says

PIECES = [
    " ",
    "  ",
    "\n",
    "\t",
    "a",
    "ab",
    "The",
    "é",
    "e\u0301",
    "1234",
    "你",
    "😀",
    "'s",
    ".",
    "\0",
]
CHATS = [
    [ASK],
    [says("system", "RULES"), ASK, says("assistant", "é <think>a</think>", name=None), ASK],
    [ASK, *calls(OSLO, "{}", reasoning="WHY")],
]


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(loading, "may_be_customised", lambda: False)


@pytest.fixture
def folder(tmp_path):
    tokenizer = tiny_media.byte_tokenizer()
    tokenizer.chat_template = "{{ bos_token }}A{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


def load(model, **options):
    return Tokenizer.load(ModelOptions(str(model), **options), FrontendOptions())


def from_the_cache(model):
    load(model)
    tokenizer = load(model)
    assert isinstance(tokenizer.hf, SavedTokenizer)
    return tokenizer


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


def sentencepiece_like(folder):
    names = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {name: i for i, name in enumerate(names)}
    hf = transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")], add_bos_token=True)
    hf.add_tokens([transformers.AddedToken("<mark>", lstrip=True, normalized=True)])
    hf.save_pretrained(folder)


def unigram(folder):
    rng, names = random.Random(0), ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b", "ab", "▁a"]
    vocabulary = [(name, -rng.randrange(1, 99) / 8) for name in names]
    transformers.XLMRobertaTokenizer(vocab=vocabulary).save_pretrained(folder)


def split_and_truncating(folder):
    hf = tiny_media.byte_tokenizer()
    hf.backend_tokenizer.enable_truncation(4)
    hf.backend_tokenizer.enable_padding(length=90)
    hf.save_pretrained(folder)
    edit(folder / "tokenizer_config.json", split_special_tokens=True)


@pytest.mark.parametrize(
    "model", [tiny.SMOL, tiny.MINILM, sentencepiece_like, unigram, split_and_truncating]
)
def test_ids_and_text_are_those_of_transformers(model, tmp_path):
    if callable(model):
        model(tmp_path)
        model = tmp_path
    ours, hf, rng = from_the_cache(model), AutoTokenizer.from_pretrained(model), random.Random(0)
    theirs = Tokenizer(hf)
    assert (ours.added, ours.special_ids) == (theirs.added, theirs.special_ids)
    for _ in range(200):
        text = "".join(rng.choices([*PIECES, *theirs.added.values()], k=rng.randrange(12)))
        for special in True, False:
            assert ours.encode(text, special) == hf.encode(text, add_special_tokens=special)
        ids = rng.choices(range(len(hf) + 2), k=5)
        assert ours.decode(ids) == theirs.decode(ids)
        assert list(map(ours.token_bytes, ids)) == list(map(theirs.token_bytes, ids))
    assert ours.hf._original is None
    assert template_settings(ours.hf) == template_settings(hf)


@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_are_those_of_transformers(name, folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ own }}" + TEMPLATES[name])
    ours, theirs = from_the_cache(folder), Tokenizer(AutoTokenizer.from_pretrained(folder))
    chats = [Chat(SimpleNamespace(tokenizer=each, placeholder=None)) for each in (ours, theirs)]
    ways = {}, {"tools": FUNCTIONS}, {"continue_final_message": True}
    for messages in CHATS:
        for way in ways:
            raw = [
                outcome(each.hf.apply_chat_template, messages, tokenize=False, own=1, **way)
                for each in (ours, theirs)
            ]
            assert raw[0] == raw[1]
            assert outcome(chats[0].prompt, messages, **way) == outcome(
                chats[1].prompt, messages, **way
            )
    assert ours.hf._original is None


@pytest.mark.parametrize("names", [(), ("default",), ("default", "tool_use"), ("rag", "tool_use")])
def test_templates_are_chosen_and_calls_refused_as_by_transformers(names, tmp_path):
    hf = tiny_media.byte_tokenizer()
    hf.chat_template = {name: name + "{{ messages }}" for name in names} or None
    hf.save_pretrained(tmp_path)
    ours, hf = from_the_cache(tmp_path).hf, AutoTokenizer.from_pretrained(tmp_path)
    both = {"continue_final_message": True, "add_generation_prompt": True}
    ways = {}, {"tools": []}, {"chat_template": "rag"}, {"chat_template": ""}, both
    for way in *ways, {"tokenize": True}, {"return_assistant_tokens_mask": True}:
        for messages in [ASK], [], [[ASK]], ["text"]:
            options = {"tokenize": False} | way
            expected = outcome(hf.apply_chat_template, messages, **options)
            assert outcome(ours.apply_chat_template, messages, **options) == expected


def test_a_template_stays_in_its_sandbox(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(Exception, match="unsafe"):
        from_the_cache(folder).hf.apply_chat_template([ASK], tokenize=False)


def test_a_change_to_any_file_is_a_miss(folder):
    def seen(hf):
        text = hf.apply_chat_template([ASK], tokenize=False)
        return text, hf.encode(f"{text}<new><newer>"), hf.eos_token_id

    def rewrite_in_place():
        before = (path := folder / "chat_template.jinja").stat()
        path.write_text(path.read_text().replace("A", "B"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    changes = [
        rewrite_in_place,
        lambda: edit(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
        lambda: edit(folder / "tokenizer_config.json", eos_token="<new>"),
        lambda: (folder / "special_tokens_map.json").write_text('{"bos_token": "<newer>"}'),
        (folder / "special_tokens_map.json").unlink,
    ]
    before = seen(from_the_cache(folder).hf)
    for change in changes:
        change()
        expected = seen(AutoTokenizer.from_pretrained(folder))
        assert seen(load(folder).hf) == seen(from_the_cache(folder).hf) == expected != before
        before = expected


def test_a_damaged_entry_is_a_miss(folder):
    expected = from_the_cache(folder).encode("abc")
    (entry,) = (Path(os.environ["OCTAVO_CACHE_DIR"]) / "tokenizers").iterdir()
    whole = entry.read_bytes()
    swapped = whole.replace(b'"a":', b'"\0":').replace(b'"b":', b'"a":').replace(b'"\0":', b'"b":')
    assert swapped != whole
    for damaged in swapped, whole[: len(whole) // 2], b"":
        entry.write_bytes(damaged)
        assert load(folder).encode("abc") == from_the_cache(folder).encode("abc") == expected


def test_the_original_outlives_its_folder_and_changes_to_it_apply(folder):
    tokenizer = from_the_cache(folder)
    expected, tokenizer.hf.chat_template = tokenizer.encode("abc"), "{{ 1 }}"
    shutil.rmtree(folder)
    hf = tokenizer.original()
    assert isinstance(hf, transformers.PreTrainedTokenizerBase) and hf is tokenizer.original()
    assert (hf.encode("abc"), hf.chat_template) == (expected, "{{ 1 }}")
    hf.add_tokens(["abc"])
    assert tokenizer.encode("abc", False) == [len(hf) - 1]


def test_a_class_with_code_of_its_own_is_never_saved(folder, tmp_path_factory, monkeypatch):
    modules = tmp_path_factory.mktemp("modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    code = "import transformers\nclass Own(transformers.PreTrainedTokenizerFast): ...\n"
    (folder / "own.py").write_text(code)
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    from_the_cache(folder)  # Untrusted, the code is not run.
    for _ in range(2):
        assert type(load(folder, trust_remote_code=True).hf).__name__ == "Own"
    edit(folder / "tokenizer_config.json", auto_map={}, tokenizer_class="WhisperTokenizer")
    for _ in range(2):
        assert type(load(folder).hf) is transformers.WhisperTokenizer


def test_a_transformers_that_behaves_otherwise_is_not_imitated(folder, monkeypatch):
    base = transformers.PreTrainedTokenizerBase
    apply = base.apply_chat_template
    monkeypatch.setattr(base, "apply_chat_template", lambda *a, **k: apply(*a, **k).lower())
    assert not any(isinstance(load(folder).hf, SavedTokenizer) for _ in range(2))
