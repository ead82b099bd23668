import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaConfig, LlamaTokenizer

from octavo import SamplingParams
from octavo.frontend.text import TextStream
from octavo.frontend.tokenizer import Tokenizer
from tests import tiny


def sentencepiece_style():
    """Spaces as U+2581, byte fallback, and a BOS token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b"]
    vocabulary = {piece: i for i, piece in enumerate([*pieces, "▁a", "ab"])}
    hf = LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("a", "b")], add_bos_token=True)
    hf.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    return hf


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    byte_level = request.param == "byte-level"
    return Tokenizer(
        AutoTokenizer.from_pretrained(tiny.SMOL) if byte_level else sentencepiece_style()
    )


def streamed(tokenizer, prompt, tokens, **params):
    stream, pieces = TextStream(tokenizer, prompt, SamplingParams(**params)), []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stopped_by:
            break
    return "".join([*pieces, stream.finish()]), stream.stopped_by


texts = st.text("ab \né世🦉", max_size=30)


@given(texts, st.lists(st.text("ab 世🦉", min_size=1, max_size=4), max_size=3), st.booleans())
def test_the_stream_is_the_text_up_to_the_first_stop_string(tokenizer, text, stops, include):
    first, *tokens = tokenizer.encode("\n" + text, add_special_tokens=False)
    text = tokenizer.hf.decode([first, *tokens])[len(tokenizer.hf.decode([first])) :]
    expected = text, None
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ended, key=len)
            expected = text[: end if include else end - len(stop)], stop
            break
    options = {"stop": stops, "include_stop_str_in_output": include}
    assert streamed(tokenizer, [first], tokens, **options) == expected


def test_any_tokens_decode_as_transformers_does(smol):
    hf = smol.get_tokenizer()
    tokens = list(range(len(hf)))
    for skip in True, False:
        text, _ = streamed(Tokenizer(hf), [], tokens, skip_special_tokens=skip)
        assert text == hf.decode(tokens, skip_special_tokens=skip)


def test_a_prompt_may_end_inside_a_character(tokenizer):
    tokens = tokenizer.encode("a🦉b", add_special_tokens=False)
    assert streamed(tokenizer, tokens[:-2], tokens[-2:])[0] == "🦉b"
    assert streamed(tokenizer, tokens[:1], tokens[1:-2])[0] == "\ufffd"


def test_bos_comes_once_in_a_prompt_and_in_a_chat(make_llm, tmp_path):
    sentencepiece_style().save_pretrained(tmp_path)
    tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA | {"vocab_size": 300}))
    llm = make_llm(tmp_path, skip_tokenizer_init=False)
    for (output,) in llm.generate("a"), llm.chat([{"role": "user", "content": "a"}]):
        assert output.prompt_token_ids[0] == 1 and output.prompt_token_ids.count(1) == 1
