import cProfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaConfig, LlamaTokenizer

from octavo import SamplingParams
from octavo.frontend.outputs.detokenizer import TextStream
from octavo.frontend.parsers.parser import ReplySyntax
from octavo.frontend.parsers.reasoning import THINK, Place
from octavo.frontend.parsers.stop_strings import StopStrings
from octavo.frontend.tokenization.tokenizer import Tokenizer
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


def streamed(tokenizer, prompt, tokens, syntax=None, **fields):
    params, pieces = SamplingParams(**fields), []
    stream = TextStream(tokenizer, prompt, params, StopStrings(params.stop or ()), syntax=syntax)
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


@given(st.text("ab", max_size=40), st.lists(st.text("ab", min_size=1, max_size=7), max_size=6))
def test_a_match_is_the_longest_ending_that_begins_a_stop_string(text, stops):
    automaton = StopStrings(stops)
    match = automaton.start
    for end, character in enumerate(text, 1):
        match = automaton.after(match, character)
        endings = [text[start:end] for start in range(end)]
        begun = (len(each) for each in endings if any(stop.startswith(each) for stop in stops))
        assert match.length == next(begun, 0)
        assert match.stop == next((each for each in endings if each in stops), None)


def test_stop_strings_that_nearly_match_take_linear_time(tokenizer):
    def calls_made(size):
        stops = [f"{'a' * length}b{i}" for i in range(8) for length in (1, size)]
        tokens = tokenizer.hf.convert_tokens_to_ids(["a"] * 2 * size)
        with cProfile.Profile() as profile:
            assert streamed(tokenizer, [], tokens, stop=stops) == ("a" * 2 * size, None)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_made(1000) < 11 * calls_made(100)


@pytest.mark.parametrize(
    ("thinking", "text", "cut"),
    [
        (False, "\n<think>a.\nb.</think>\n\nYes", ".No"),
        (True, "a.\n</think>\n\nYes <think>", "\nNo"),
        (False, "<thin", ".k>"),
        (False, "", "\nNo"),
        (True, "a.\n</th", ""),
        (False, "<th", ""),
    ],
)
def test_stop_strings_count_only_after_the_reasoning(tokenizer, thinking, text, cut):
    tokens = tokenizer.encode(f"7{text}{cut}", add_special_tokens=False)
    tokens = tokens[list(map(tokenizer.token_bytes, tokens)).index(b"7") + 1 :]
    syntax = ReplySyntax(THINK, Place.REASONING if thinking else Place.START)
    expected = text, cut[:1] or None
    assert streamed(tokenizer, [], tokens, syntax, stop=[".", "\n"]) == expected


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
