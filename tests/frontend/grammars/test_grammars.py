"""A model with random weights writes noise, so whatever is well formed is the grammar's doing."""

import json
import re
import weakref
from concurrent.futures import Future

import jsonschema
import msgspec
import pytest
from transformers import AutoTokenizer, LlamaConfig, LlamaTokenizer

from octavo import LLM, SamplingParams, StructuredOutputsParams
from octavo.core.messages import Abort, Request
from octavo.core.options import EngineOptions
from octavo.core.outputs import GenerationError
from octavo.core.validation import InvalidValue
from octavo.engine.grammars import GrammarError
from octavo.frontend.client.launch import start_engine
from octavo.frontend.grammars import trial
from octavo.frontend.grammars.lark import MAX_GRAMMAR_CHARACTERS
from tests import tiny

PERSON = {
    "$defs": {"pet": {"properties": {"kind": {"enum": ["cat", "hérisson"]}}, "type": "object"}},
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its vocabulary is padded beyond the tokenizer's, and is no multiple of 8."""
    folder = tmp_path_factory.mktemp("noise")
    tiny.save_model(folder, LlamaConfig(**tiny.LLAMA | {"vocab_size": 49203}))
    AutoTokenizer.from_pretrained(tiny.SMOL).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder) as llm:
        yield llm


def params(constraint, **others):
    constraint = StructuredOutputsParams(**constraint) if constraint else None
    return SamplingParams(structured_outputs=constraint, **{"max_tokens": 200, "seed": 1} | others)


def samples(llm, constraint, n=6, **others):
    (output,) = llm.generate("Answer:", params(constraint, n=n, **others), use_tqdm=False)
    return output.outputs


def texts(llm, constraint, **others):
    outputs = samples(llm, constraint, **others)
    assert {each.finish_reason for each in outputs} == {"stop"}
    return [each.text for each in outputs]


@pytest.mark.parametrize("form", [dict, lambda s: "\ufeff" + json.dumps(s, indent=2) + "\r\n"])
def test_json_obeys_its_schema(llm, form):
    for text in texts(llm, {"json": form(PERSON), "disable_additional_properties": True}):
        value = json.loads(text)
        jsonschema.validate(value, PERSON)
        assert list(value) == ["name", "age", "pets"]
        assert all(pet.keys() <= {"kind"} for pet in value["pets"])


def test_json_object_is_an_object(llm):
    brace = llm.get_tokenizer().convert_tokens_to_ids(['"', "}", ":", "1"])
    for text in texts(llm, {"json_object": True}, logit_bias=dict.fromkeys(brace, 15)):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-f]{2}(é|🙂)\n\w"}, r"[0-9]{3}/[a-f]{2}(é|🙂)\n[0-9a-zA-Z_]"),
        ({"regex": "^ab?$"}, "ab?"),
        ({"regex": ""}, ""),
        ({"choice": ['a"b', "x|y", "\\🙂\n\x7f"]}, 'a"b|x\\|y|\\\\🙂\n\x7f'),
        ({"grammar": 'start: "(" start ")" | N\nN: /[0-9]/'}, r"\(*[0-9]\)*"),
        ({"grammar": '\ufeffstart: "a" b\r\n\r\nb: "b"\r\n'}, "ab"),
        ({"grammar": 'root ::= "SELECT " col\ncol ::= "a" | [x-z]{2}'}, "SELECT (a|[x-z]{2})"),
    ],
)
def test_text_matches(llm, constraint, pattern):
    for text in texts(llm, constraint):
        assert re.fullmatch(pattern, text), text


def test_a_choice_may_begin_another(llm):
    choices = ["a", "ab", ""]
    assert set(texts(llm, {"choice": choices}, n=40, temperature=100)) == set(choices)


@pytest.mark.parametrize(
    ("options", "longest"),
    [({}, 24), ({"disable_any_whitespace": True}, 0), ({"whitespace_pattern": " {1,3}"}, 3)],
)
def test_whitespace_is_bounded_even_for_a_model_that_loves_it(llm, options, longest):
    blanks = llm.get_tokenizer().convert_tokens_to_ids(["Ġ", "Ċ", "ĉ"])
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
    schema["x-guidance"] = {"whitespace_pattern": " +"}
    for text in texts(llm, {"json": schema, **options}, logit_bias=dict.fromkeys(blanks, 100)):
        assert json.loads(text) == [None, None]
        assert max(map(len, re.findall(r"\s*", text))) in range(bool(longest), longest + 1)


def test_a_complete_grammar_ends_the_sample(llm):
    (sample,) = samples(llm, {"choice": ["7"]}, n=1, ignore_eos=True, min_tokens=3)
    assert (sample.text, len(sample.token_ids), sample.finish_reason) == ("7", 1, "stop")


def test_logprobs_are_the_models_own(llm):
    free, bound = (samples(llm, c, n=1, logprobs=3)[0] for c in (None, {"choice": ["7"]}))
    top = {token: entry for token, entry in free.logprobs[0].items() if entry.rank <= 3}
    assert top.items() <= bound.logprobs[0].items()


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
        ({"choice": []}, "choice"),
        ({"json": "{"}, "cannot read"),
        ({"json": "[]"}, "must be an object"),
        ({"json": "[" * 100_000}, "cannot read"),
        ({"json": {"maximum": float("nan")}}, "cannot read"),
        ({"json": {"type": "text"}}, "Invalid type"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "no text can satisfy"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"regex": "a" * MAX_GRAMMAR_CHARACTERS}, "limit"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: " + "(" * 9999 + '"a"' + ")" * 9999}, "nested"),
        ({"grammar": "what"}, "GBNF"),
    ],
)
def test_a_bad_constraint_is_refused(llm, constraint, cause):
    with pytest.raises(InvalidValue, match=cause) as caught:
        tiny.generate(llm, "a", structured_outputs=StructuredOutputsParams(**constraint))
    assert len(str(caught.value)) < 500


def test_it_needs_a_tokenizer(make_llm):
    with pytest.raises(InvalidValue, match="skip_tokenizer_init"):
        make_llm().generate({"prompt_token_ids": [3]}, params({"regex": "a"}))


@pytest.mark.parametrize("stem", ["rule", "TERMINAL"])
def test_a_grammar_that_would_crash_llguidance_is_refused(llm, stem):
    rules = "".join(f'{stem}{i}: {stem}{i + 1} "a"\n' for i in range(7000))
    named = "<|im_start|> <[49151]>"  # The trial must get past these.
    with pytest.raises(InvalidValue, match="too deep"):
        samples(llm, {"grammar": f'start: {named} {stem}0\n{rules}{stem}7000: "a"'})


def test_a_grammar_that_compiles_too_slowly_is_refused(llm, monkeypatch):
    monkeypatch.setattr(trial, "CPU_SECONDS", 0.01)
    rules = "".join(f"T{i}: T{i + 1} T{i + 1}\n" for i in range(60))
    with pytest.raises(InvalidValue, match="seconds to compile"):
        samples(llm, {"grammar": f'start: T0\n{rules}T60: "a"'})


def test_a_billion_dictated_characters_cost_no_more_than_one(llm):
    (sample,) = samples(llm, {"regex": "((a{1000}){1000}){1000}"}, n=1, max_tokens=3)
    assert set(sample.text) == {"a"}


def test_same_answer_when_preempted_and_with_two_steps_in_flight(llm, folder):
    constraints = [{"regex": "[a-z ]{60,90}"}, None, {"json": PERSON}, {"choice": ["a", "bcd"]}] * 2
    each = [params(c, seed=i, max_tokens=40) for i, c in enumerate(constraints)]
    alone = [llm.generate("Answer:", p, use_tqdm=False)[0].outputs for p in each]
    with LLM(folder, num_gpu_blocks_override=7, max_num_batched_tokens=6) as small:
        small._engine.executor.steps_in_flight = 2
        together = small.generate(["Answer:"] * len(each), each, use_tqdm=False)
        assert small._engine.scheduler.preemptions
    assert [output.outputs for output in together] == alone


def drain(engine):
    return [delta for _ in iter(lambda: engine.busy, False) for delta in engine.step()]


def test_an_engine_with_no_frontend_reads_the_vocabulary_itself(llm, folder):
    request = llm.requests.prepare("0", "Answer:", params({"regex": "[a-z]{30}"})).request
    engine = start_engine(EngineOptions.from_keywords(model=folder))
    engine.submit(msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=Request))
    tokens = [token for delta in drain(engine) for token in delta.tokens]
    assert tokens == samples(llm, {"regex": "[a-z]{30}"}, n=1)[0].token_ids


def test_others_pass_a_request_whose_grammar_is_compiling(make_llm, monkeypatch):
    engine, compiling = make_llm(max_num_seqs=1)._engine, Future()
    monkeypatch.setattr(engine._grammars, "submit", lambda source: compiling)
    for name, grammar in ("slow", "g"), ("dropped", "g"), ("plain", None):
        engine.submit(Request(id=name, prompt=[5], max_tokens=2, grammar=grammar))
    engine.submit(Abort("dropped"))
    assert [delta.request_id for _ in range(5) for delta in engine.step()] == ["plain"] * 2
    compiling.set_exception(GrammarError("no good"))
    assert [(d.request_id, d.error) for d in drain(engine)] == [
        ("slow", "its grammar failed: no good")
    ]


def test_a_grammar_that_outgrows_a_steps_limits_is_an_error_not_free_text(llm):
    rules = " | ".join(f'"c" "{i}"' for i in range(2500))
    with pytest.raises(GenerationError, match="its grammar failed"):
        samples(llm, {"grammar": f'start: "123" "4" wide\nwide: {rules}'}, n=1)


def test_a_regex_that_fills_its_lexer_fails_no_later_request(llm):
    ambiguous = {"regex": "123([a-z ]*[a-m][a-z ]{6}){2}[a-z ]{5000}"}
    with pytest.raises(GenerationError, match="ambiguous"):
        samples(llm, ambiguous, n=2, min_tokens=200)  # Not even the end token can be sampled.
    assert samples(llm, ambiguous, n=1, max_tokens=3)[0].text == "123"


def test_only_a_few_grammars_outlive_their_requests(llm):
    held, *others = (llm._grammars.submit(f'start: "{i}"') for i in range(10))
    compiled = weakref.WeakSet(future.result() for future in others)
    del others
    assert len(compiled) == 4 and llm._grammars.submit('start: "0"') is held


def test_sentencepiece_spaces_and_byte_fallback(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")]).save_pretrained(tmp_path)
    tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA | {"vocab_size": len(pieces)}))
    with LLM(tmp_path) as llm:
        assert set(texts(llm, {"choice": [" a b", "a é"]}, n=20)) == {" a b", "a é"}
