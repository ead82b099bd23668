"""Timestamps, subtitles, streams and translations of whisper-tiny, with the `openai` client."""

import io

import numpy as np
import openai
import pytest
import soxr
import torch
import transformers

from octavo import CompletionOutput, RequestOutput
from octavo.core.options import EngineOptions
from octavo.frontend.inputs.defaults import GenerationDefaults
from octavo.frontend.inputs.processors import create_processor
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.frontend.transcription import Transcription
from octavo.models.inspection import inspect_model
from octavo.weights.repository import Repository
from tests.server.running import Server
from tests.tiny_media import WHISPER, recording, speech

RATE = 16000
LINES = "Please open the window.", "Thank you very much for your help.", "I would like some coffee."


def spoken(lines, pause, voice="en-us"):
    clips = [soxr.resample(*speech(line, voice), RATE) for line in lines]
    return np.concatenate([part for c in clips for part in (c, np.zeros(pause * RATE, c.dtype))])


def wav(samples):
    return recording(samples, RATE, subtype="FLOAT")


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("whisper") / "log", WHISPER, "--dtype", "float32"
    ) as server:
        yield server.client.audio


@pytest.fixture(scope="module")
def reference():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)

    def features(samples):
        return processor(samples, sampling_rate=RATE, return_tensors="pt").input_features

    return model, processor, features


@pytest.mark.slow
def test_segments_are_those_of_transformers(audio, reference):
    model, processor, features = reference
    samples = spoken(LINES, 2)
    options = {"language": "en", "return_timestamps": True, "return_segments": True}
    (expected,) = model.generate(features(samples), **options)["segments"]
    with torch.no_grad():
        start = torch.tensor([[model.config.decoder_start_token_id]])
        first = model(features(samples), decoder_input_ids=start).logits[0, 0].softmax(0)

    def transcribe(form, **more):
        return audio.transcriptions.create(
            model=WHISPER, file=wav(samples), response_format=form, **more
        )

    reply = transcribe("verbose_json", timestamp_granularities=["segment"])
    type(reply).model_validate(reply.to_dict())
    assert (reply.language, reply.duration) == ("en", len(samples) / RATE)
    assert len(expected) > 1
    for ours, theirs in zip(reply.segments, expected, strict=True):
        assert ours.tokens == theirs["tokens"].tolist()
        assert (ours.start, ours.end) == pytest.approx(
            (float(theirs["start"]), float(theirs["end"]))
        )
        assert ours.text == processor.decode(ours.tokens, skip_special_tokens=True)
        assert ours.no_speech_prob == pytest.approx(first[50362].item(), rel=1e-2)
    assert reply.text == "".join(each.text for each in reply.segments).strip()

    import av  # FFmpeg reads the subtitles back.

    for form, container in ("srt", "srt"), ("vtt", "webvtt"):
        with av.open(io.BytesIO(transcribe(form).encode()), format=container) as file:
            cues = [(p.pts, p.pts + p.duration, bytes(p).decode()) for p in file.demux() if p.size]
        assert cues == [
            (round(s.start * 1000), round(s.end * 1000), s.text.strip()) for s in reply.segments
        ]


@pytest.mark.slow
def test_a_long_recording_is_timed_and_streamed_to_its_end(audio):
    samples = spoken(LINES, 21)
    request = {"model": WHISPER, "file": wav(samples), "language": "en"}
    segments = audio.transcriptions.create(response_format="verbose_json", **request).segments
    for word, line in ("window", 0), ("help", 1), ("coffee", 2):
        begins = len(spoken(LINES[:line], 21)) / RATE if line else 0
        (segment,) = (each for each in segments if word in each.text)
        assert segment.start <= begins + 0.5 <= segment.end

    *deltas, done = audio.transcriptions.create(stream=True, **request)
    assert {each.type for each in deltas} == {"transcript.text.delta"} and len(deltas) > 1
    assert done.type == "transcript.text.done"
    assert done.usage.total_tokens > done.usage.output_tokens > len(done.text.split())
    text = audio.transcriptions.create(**request).text
    assert "".join(each.delta for each in deltas) == done.text == text
    # As a client of vLLM reads it.
    extra = {"stream_include_usage": True, "max_completion_tokens": 2}
    *chunks, last = audio.transcriptions.create(stream=True, extra_body=extra, **request)
    assert "".join(each.choices[0]["delta"]["content"] for each in chunks) == last.text
    assert chunks[-1].choices[0]["finish_reason"] == "length"
    assert (last.object, last.choices, last.usage.completion_tokens) == (
        "transcription.chunk",
        [],
        6,
    )


@pytest.mark.slow
def test_a_translation_is_that_of_transformers(audio, reference):
    model, processor, features = reference
    samples = spoken(["Buenos días. Muchas gracias por todo, y hasta mañana."], 0, "es")
    (tokens,) = model.generate(features(samples), task="translate")
    text = audio.translations.create(model=WHISPER, file=wav(samples)).text
    assert text == processor.decode(tokens, skip_special_tokens=True).strip()
    assert text != audio.transcriptions.create(model=WHISPER, file=wav(samples)).text
    reply = audio.translations.create(
        model=WHISPER, file=wav(samples), response_format="verbose_json"
    )
    assert (reply.language, reply.segments[0].start) == ("en", 0) and reply.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"stream": True, "response_format": "srt"}, "stream"),
        ({"n": 2}, "n"),
        ({"n": 200, "use_beam_search": True}, "n"),
        ({"use_beam_search": True, "response_format": "vtt"}, "use_beam_search"),
        ({"stream": True, "temperature": -1}, "temperature"),
    ],
)
def test_fields_that_exclude_each_other(audio, fields, blamed):
    file = wav(spoken(LINES[:1], 0))
    with pytest.raises(openai.BadRequestError) as refusal:
        audio.transcriptions.create(model=WHISPER, file=file, language="en", extra_body=fields)
    assert refusal.value.param == blamed


@pytest.mark.slow
def test_beams_and_silence(audio):
    beams = {"use_beam_search": True, "n": 2}
    file = wav(spoken(LINES[:1], 0))
    reply = audio.transcriptions.create(model=WHISPER, file=file, extra_body=beams)
    assert "open the window" in reply.text
    silence = {"model": WHISPER, "file": wav(np.zeros(RATE))}
    assert audio.transcriptions.create(response_format="verbose_json", **silence).segments == []
    assert [event.text for event in audio.transcriptions.create(stream=True, **silence)] == [""]


def test_a_loop_is_tried_again_and_an_open_segment_is_read_on():
    options = EngineOptions.from_keywords(model=WHISPER)
    model, tokenizer = inspect_model(options), Tokenizer.load(options.model, options.frontend)
    processor = create_processor(model, options, tokenizer)
    noise = np.random.default_rng(0).normal(0, 0.1, 3 * RATE)
    work = Transcription(processor, wav(noise), "en", "", timed=True)
    defaults = GenerationDefaults(model, Repository(options.model), tokenizer, processor)
    work.begin([], defaults, temperature=0)
    zero, (one, two) = processor.timestamps.first, tokenizer.encode(" one two", False)

    asked = []
    for tokens, reason in [
        ([zero, *[one] * 200], "length"),
        ([zero, one, zero + 50, zero + 50, two], "stop"),
        ([zero, two, zero + 25, processor.timestamps.end_of_text], "stop"),
    ]:
        ((prompt, params),) = work.jobs()
        asked.append((len(prompt["multi_modal_data"]["audio"]) / RATE, params.temperature))
        sample = CompletionOutput(0, "", tokens, -1.0, None, reason)
        work.take([RequestOutput("", None, [], None, [sample], True)], [])
    assert asked == [(3, 0), (3, 0.2), (2, 0)] and not work.windows
    segments = [(each.start, each.end, each.text) for each in work.transcript.segments()]
    assert segments == [(0, 1, " one"), (1, 1.5, " two")]
