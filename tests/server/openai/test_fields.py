"""Every request field of vLLM 0.36: each is read, is refused by name, or can change nothing."""

import dataclasses
import json

import msgspec
import pytest

from octavo import PoolingParams, SamplingParams, StructuredOutputsParams
from octavo.engine.engine import Engine
from octavo.server.openai.routes import ENDPOINTS, transcriptions
from tests.server.openai.test_generation import ask
from tests.server.running import KEY

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]

# In each text, a field that is refused has a "!", and one without any effect a "~".
SAMPLING = """n presence_penalty frequency_penalty repetition_penalty temperature top_p top_k min_p
    seed stop stop_token_ids ignore_eos max_tokens min_tokens logprobs prompt_logprobs logit_bias
    skip_special_tokens spaces_between_special_tokens include_stop_str_in_output stream_interval
    structured_outputs allowed_token_ids bad_words !watermarking !logprob_token_ids
    !thinking_token_budget !repetition_detection !routed_experts_prompt_start"""
GENERATION = f"""{SAMPLING} model stream stream_options response_format use_beam_search
    length_penalty truncate_prompt_tokens truncation_side echo add_special_tokens priority
    request_id return_tokens_as_token_ids return_token_ids cache_salt !return_weight_versions
    !kv_transfer_params !ec_transfer_params !vllm_xargs ~user ~session_id
    ~return_token_offsets ~mm_payload ~return_mm_kwargs"""  # vLLM reads the last 3 only to render.
TEMPLATE = "chat_template_kwargs !chat_template !media_io_kwargs !mm_processor_kwargs"
MESSAGES = f"messages add_generation_prompt continue_final_message add_special_tokens {TEMPLATE}"
POOLING = """model truncate_prompt_tokens truncation_side request_id priority cache_salt
    use_activation add_special_tokens !padding ~user"""
PAIRS = f"{POOLING} {TEMPLATE} documents max_tokens_per_query max_tokens_per_doc instruction"
SPEECH = """file model language prompt response_format stream stream_include_usage
    stream_continuous_usage_stats use_beam_search n length_penalty temperature top_p top_k min_p
    seed frequency_penalty repetition_penalty presence_penalty max_completion_tokens !hotwords
    !vllm_xargs !to_language !include_stop_str_in_output !watermarking"""
ROUTES = {
    COMPLETIONS: f"{GENERATION} prompt !suffix !prompt_embeds",
    CHAT: f"""{GENERATION} {MESSAGES} top_logprobs max_completion_tokens tools tool_choice
        reasoning_effort include_reasoning parallel_tool_calls documents return_prompt_text""",
    "/tokenize": f"""model prompt return_token_strs {MESSAGES} reasoning_effort documents tools
        ~response_format""",  # It adds nothing to a prompt here.
    "/detokenize": "model tokens",
    "/v1/embeddings": f"""{POOLING} {MESSAGES} input encoding_format embed_dtype endianness
        dimensions""",
    "/pooling": f"""{POOLING} {MESSAGES} input encoding_format embed_dtype endianness dimensions
        task""",
    "/classify": f"{POOLING} {MESSAGES} input",
    "/score": f"{PAIRS} queries items text_1 text_2 data_1 data_2",
    "/rerank": f"{PAIRS} query top_n return_documents",
    "/v1/audio/transcriptions": f"{SPEECH} timestamp_granularities ignore_eos !transcript_mode",
    "/v1/audio/translations": SPEECH,
}
CLASSES = {
    SamplingParams: f"""{SAMPLING} detokenize output_kind !prompt_logprob_token_ids !extra_args
        !prompt_logprob_start !flat_logprobs !output_text_buffer_length !skip_reading_prefix_cache
        !trace_decode_token_ids ~skip_clone""",
    PoolingParams: """use_activation dimensions task !step_tag_id !returned_token_ids !output_kind
        !requires_token_ids !skip_reading_prefix_cache !late_interaction_params !extra_kwargs
        !late_chunking_params""",
    StructuredOutputsParams: """json regex choice grammar json_object disable_any_whitespace
        disable_additional_properties whitespace_pattern !structural_tag""",
}


def check(listed, read, make):
    for field in listed.split():
        name = field.lstrip("!~")
        assert (name in read) == (name == field), name
        if field.startswith("!"):
            with pytest.raises(ValueError, match=f"^{name} is not supported") as refusal:
                make(**{name: 7})
            assert refusal.value.field == name


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_of_a_route(path):
    (body,) = (each.body for each in (*ENDPOINTS, *transcriptions.ENDPOINTS) if each.path == path)
    read = {field.name for field in msgspec.structs.fields(body.schema_type())}
    check(ROUTES[path], read, lambda **fields: body.read(fields | {"file": b""}))


@pytest.mark.parametrize("kind", CLASSES)
def test_every_field_of_a_class(kind):
    check(CLASSES[kind], {field.name for field in dataclasses.fields(kind)}, kind)


def test_a_value_that_asks_for_nothing_is_let_through(service):
    assert SamplingParams(skip_clone=True, extra_args={}, watermarking=None) == SamplingParams()
    fields = {"priority": 0, "vllm_xargs": {}, "watermarking": False, "user": "a", "max_tokens": 1}
    assert ask(service, COMPLETIONS, prompt="Hi", **fields)
    with pytest.raises(ValueError, match="structural_tag is not supported"):
        ask(service, COMPLETIONS, prompt="Hi", structured_outputs={"structural_tag": "{}"})


@pytest.mark.parametrize(("side", "kept"), [(None, [7, 8]), ("left", [7, 8]), ("right", [5, 6])])
def test_truncation_side(service, side, kept):
    fields = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    (answer,) = ask(service, COMPLETIONS, prompt=[5, 6, 7, 8], max_tokens=1, **fields)
    assert answer["choices"][0]["prompt_token_ids"] == kept


def test_a_long_text_keeps_its_start(service, tokenizer, monkeypatch):
    monkeypatch.setattr("octavo.frontend.tokenization.long_texts.PIECE", 4096)
    text = "".join(f"{number}, " for number in range(9000))
    fields = {"truncate_prompt_tokens": 9, "truncation_side": "right", "return_token_ids": True}
    (answer,) = ask(service, COMPLETIONS, prompt=text, max_tokens=1, **fields)
    assert answer["choices"][0]["prompt_token_ids"] == tokenizer.encode(text[:99])[:9]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_in_a_chat_repeats_the_message_that_goes_on(service, stream):
    def texts(**fields):
        fields |= {"n": 2, "seed": 1, "max_tokens": 3, "stream": stream}
        joined = ["", ""]
        for choice in (c for each in ask(service, CHAT, **fields) for c in each["choices"]):
            joined[choice["index"]] += choice["delta" if stream else "message"].get("content", "")
        return joined

    begun = {"role": "assistant", "content": [{"type": "text", "text": "Well,"}]}
    going_on = {"messages": [*HELLO, begun], "continue_final_message": True}
    assert texts(**going_on, echo=True) == ["Well," + text for text in texts(**going_on)]
    assert texts(messages=HELLO, echo=True) == texts(messages=HELLO)


def test_the_first_chunk_of_a_chat_describes_its_prompt(service, tokenizer):
    fields = {"messages": HELLO, "return_token_ids": True, "return_prompt_text": True}
    text = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    for stream in False, True:
        first, *rest = ask(service, CHAT, max_tokens=2, stream=stream, **fields)
        assert (first["prompt_text"], first["prompt_token_ids"]) == (text, tokenizer.encode(text))
        assert not any(chunk.keys() & {"prompt_text", "prompt_token_ids"} for chunk in rest)


def test_stream_interval_joins_all_chunks_but_the_first_and_the_last(service):
    fields = {"prompt": "Hi", "max_tokens": 40, "ignore_eos": True, "return_token_ids": True}
    chunks = ask(service, COMPLETIONS, stream=True, stream_interval=16, **fields)
    counts = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert sum(counts) == 40 and all(count >= 16 for count in counts[1:-1])


def test_a_priority_reaches_the_engine(service, monkeypatch):
    seen, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda own, m: seen.append(m.priority) or submit(own, m))
    monkeypatch.setattr(service.llm.requests, "_takes_priorities", True)
    ask(service, COMPLETIONS, prompt=["a", "b"], max_tokens=1, priority=-3)
    ask(service, CHAT, messages=HELLO, max_tokens=1, priority=2)
    assert seen == [-3, -3, 2]


def test_headers_override_the_id_and_the_priority(server):
    def post(headers, **fields):
        headers |= {"Authorization": f"Bearer {KEY}"}
        body = {"prompt": "Hi", "max_tokens": 1} | fields
        answer = json.loads(server.fetch(COMPLETIONS, body, headers).data)
        return answer.get("id") or answer["error"]["param"]

    assert post({}, request_id="mine") == "cmpl-mine"
    assert post({"X-Request-Id": "theirs"}, request_id="mine") == "cmpl-theirs"
    assert post({}, request_id="a\r\nb") == "request_id"
    assert post({}, priority=1) == post({"X-Vllm-Priority": "1"}) == "priority"  # Under fcfs.
