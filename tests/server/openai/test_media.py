"""Images, BART and Whisper over HTTP, through the `openai` client."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers

from tests import tiny, tiny_media
from tests.frontend.inputs.test_media import serving
from tests.server.running import Server
from tests.tiny_media import asking, data_url, in_container, picture, recording, saved, speech

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

PICTURE = picture(0)
URL = data_url(saved(PICTURE))
FLAGS = "--dtype", "float32", "--served-model-name", "tiny"
SENTENCE = "Please open the window."


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


@pytest.fixture(scope="module")
def site():
    with serving(saved(PICTURE)) as server:
        yield server


@pytest.fixture(scope="module")
def llava(tiny_llava, tmp_path_factory, site):
    folder = tmp_path_factory.mktemp("pictures")
    flags = "--allowed-media-domains", site.host, "--allowed-local-media-path", folder
    with Server(folder / "log", tiny_llava, *FLAGS, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("whisper") / "log", tiny_media.WHISPER) as server:
        yield server


def ask(server, messages, **more):
    return server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=4, temperature=0, logprobs=True, **more
    )


def transcribe(server, file, **more):
    return server.client.audio.transcriptions.create(model=tiny_media.WHISPER, file=file, **more)


def test_an_image_from_any_url_is_answered_as_by_transformers(llava, tiny_llava, site):
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_llava)
    processor = transformers.AutoProcessor.from_pretrained(tiny_llava)
    inputs = processor(PICTURE, "USER: <image>\nWhat? ASSISTANT:", return_tensors="pt")
    theirs = model.generate(
        **inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    expected = torch.cat(theirs.logits).log_softmax(-1).amax(-1).tolist()

    PICTURE.save(path := llava.log.with_name("a.webp"), lossless=True)
    for url, cached in (URL, 0), (f"http://{site.host}/image", 32), (path.as_uri(), 32):
        reply = ask(llava, asking("What?", url))
        logprobs = [entry.logprob for entry in reply.choices[0].logprobs.content]
        assert logprobs == pytest.approx(expected, abs=2e-3)
        assert reply.usage.prompt_tokens_details.cached_tokens == cached
    tokens = llava.json("/tokenize", {"messages": asking("What?", URL)})["tokens"]
    assert tokens == inputs.input_ids[0].tolist() and len(tokens) == reply.usage.prompt_tokens


def test_the_agents_protocols_show_an_image_as_a_chat_does(llava):
    def texts(items, messages):
        fields = {"temperature": 0, "max_tokens": 4, "max_output_tokens": 4}
        response = llava.json("/v1/responses", fields | {"input": items})
        message = llava.json("/v1/messages", fields | {"messages": messages})
        counted = llava.json("/v1/messages/count_tokens", {"messages": messages})
        assert counted["input_tokens"] == response["usage"]["input_tokens"]
        return {response["output"][0]["content"][0]["text"], message["content"][0]["text"]}

    def user(*content):
        return {"role": "user", "content": list(content)}

    part, text = {"type": "input_image", "image_url": URL}, {"type": "text", "text": "What?"}
    source = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
    block = {"type": "image", "source": source}
    expected = ask(llava, asking("What?", URL)).choices[0].message.content
    assert texts([user(part, text)], [user(block, text)]) == {expected}

    note = {"role": "tool", "content": "[An image, which follows.]"}
    expected = ask(llava, [note, user({"type": "image_url", "image_url": {"url": URL}})])
    output = {"type": "function_call_output", "call_id": "a", "output": [part]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    assert texts([output], [user(result)]) == {expected.choices[0].message.content}


def test_a_bad_image_fails_its_request_alone(llava, site):
    good = asking("Which?", URL, data_url(saved(picture(1), "JPEG")))
    expected = ask(llava, good).choices
    with serving() as other, ThreadPoolExecutor(8) as pool:
        bad = {
            "image 2: it cannot be decoded": asking("", URL, data_url(saved(PICTURE)[:200])),
            "2 of the placeholder <image> and 1 images": asking("<image>", URL),
            "allowed_media_domains": asking("", f"http://{other.host}/image"),
            "answered 404": asking("", f"http://{site.host}/missing"),
            "allowed_local_media_path": asking("", f"file://{__file__}"),
            "an image must be like": asking("", None),
        }
        pairs = {m: (pool.submit(ask, llava, bad[m]), pool.submit(ask, llava, good)) for m in bad}
        for message, (refused, answered) in pairs.items():
            with pytest.raises(openai.BadRequestError, match=message):
                refused.result()
            assert answered.result().choices == expected


def test_a_model_without_ears_refuses_a_recording(llava):
    with pytest.raises(openai.BadRequestError, match="takes no audio"):
        llava.client.audio.transcriptions.create(model="tiny", file=recording(np.zeros(9), 8000))


@pytest.mark.slow
def test_bart_completes(tmp_path):
    model, tokenizer = tiny_media.save_bart(tmp_path)
    texts = ["Fog at nine.", "The tide comes in twice a day."]
    with Server(tmp_path / "log", tmp_path, *FLAGS) as server:
        complete = server.client.completions.create
        reply = complete(model="tiny", prompt=texts, max_tokens=8, temperature=0, logprobs=0)
        with pytest.raises(openai.BadRequestError, match="drop echo"):
            complete(model="tiny", prompt="Hi", echo=True)
        server.wait_until_idle()
    for text, choice in zip(texts, reply.choices, strict=True):
        source = tokenizer(text, return_tensors="pt").input_ids
        tokens = model.generate(source, max_new_tokens=8)[0].tolist()
        expected = tiny.reference_logprobs(model, tokens[:-1], input_ids=source).amax(-1)
        assert choice.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=2e-3)
    assert reply.usage.prompt_tokens == sum(len(text) + 3 for text in texts)


def test_a_small_whisper_transcribes_as_transformers_does(tmp_path):
    """With the real tokenizer and settings, and random weights."""
    name = tiny_media.WHISPER
    processor = transformers.AutoProcessor.from_pretrained(name)
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.AutoConfig.from_pretrained(name, **sizes)
    model = tiny.save_model(tmp_path, config, transformers.AutoModelForSpeechSeq2Seq)
    model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    for part in model.generation_config, processor:
        part.save_pretrained(tmp_path)
    samples = np.random.default_rng(0).integers(-9000, 9000, 16000, np.int16)
    features = processor(samples / 32768, sampling_rate=16000, return_tensors="pt").input_features
    file = recording(samples, 16000, "FLAC")

    flags = f"--dtype float32 --max-model-len 10 --served-model-name {name}".split()
    with Server(tmp_path / "log", tmp_path, *flags) as server:
        for language in {}, {"language": "de"}:
            (tokens,) = model.generate(features, task="transcribe", max_new_tokens=6, **language)
            expected = processor.decode(tokens, skip_special_tokens=True).strip()
            assert transcribe(server, file, **language).text == expected
        assert transcribe(server, file, response_format="text", **language) == expected + "\n"
        *deltas, done = transcribe(server, file, stream=True, **language)
        assert "".join(each.delta for each in deltas) == done.text == expected
        (tokens,) = model.generate(features, task="translate", max_new_tokens=6)
        translated = server.client.audio.translations.create(model=name, file=file)
        assert translated.text == processor.decode(tokens, skip_special_tokens=True).strip()
        assert transcribe(server, file, response_format="vtt").startswith("WEBVTT\n\n00:00:0")
        for field, value in [
            ("file", b"not a recording"),
            ("language", "klingon"),
            ("response_format", "diarized_json"),
            ("temperature", -1),
            ("timestamp_granularities", ["segment"]),
            ("timestamp_granularities", ["word"]),
        ]:
            with pytest.raises(openai.BadRequestError) as refusal:
                transcribe(server, **{"file": file, field: value})
            assert refusal.value.param == field
        for body, kind in (
            ({}, "application/json"),
            (b"--x\r\n?", "multipart/form-data; boundary=x"),
        ):
            response = server.fetch("/v1/audio/transcriptions", body, {"Content-Type": kind})
            assert response.status == 400
        server.wait_until_idle()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "rate", "channels"), [("WAV", 8000, 1), ("FLAC", 48000, 2), ("MP3", 44100, 2)]
)
def test_whisper_hears_every_format(whisper, format, rate, channels):
    import soxr

    samples = soxr.resample(*speech(SENTENCE), rate)
    file = recording(np.stack([samples] * channels, 1), rate, format)
    assert words(transcribe(whisper, file).text) == words(SENTENCE)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "codec"), [("webm", "libopus"), ("ipod", "aac")])
def test_whisper_hears_browsers_and_phones(whisper, format, codec):
    import soxr

    file = in_container(soxr.resample(*speech(SENTENCE), 48000)[None], 48000, format, codec)
    assert words(transcribe(whisper, file).text) == words(SENTENCE)


@pytest.mark.slow
@pytest.mark.parametrize(("peak", "subtype"), [(9e-4, "PCM_16"), (1e-5, "FLOAT")])
def test_whisper_hears_a_faint_recording(whisper, peak, subtype):
    samples, rate = speech(sentence := "Thank you very much for your help.")
    file = recording(samples / np.abs(samples).max() * peak, rate, subtype=subtype)
    assert words(transcribe(whisper, file).text) == words(sentence)


@pytest.mark.slow
def test_whisper_writes_in_the_language_that_it_is_told(whisper):
    sentence = "Buenos días. Muchas gracias por todo, y hasta mañana."
    assert transcribe(whisper, recording(*speech(sentence, "es")), language="es").text == sentence


@pytest.mark.slow
def test_whisper_hears_a_long_recording_to_its_end(whisper):
    lines = [SENTENCE, "Thank you very much for your help.", "I would like a cup of coffee."]
    clips, rate = [speech(line)[0] for line in lines], speech("a")[1]
    pause = np.zeros(21 * rate, np.float32)
    file = recording(np.concatenate([clips[0], pause, clips[1], pause, clips[2], pause]), rate)
    reply = transcribe(whisper, file, language="en", prompt="A few remarks.")
    assert reply.usage.seconds > 63
    assert re.search("open the window .*thank you very much .*cup of coffee", words(reply.text))
    assert transcribe(whisper, recording(pause, rate)).text == ""
