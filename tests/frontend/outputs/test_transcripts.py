"""Whisper's timestamps, segments, subtitles and streamed text, without a model."""

import random

import pytest
import torch
import transformers

from octavo.core.outputs import CompletionOutput
from octavo.core.rules import Timestamps
from octavo.frontend.outputs.transcripts import LiveText, Reading, Transcript, timed_spans
from octavo.runner.sampling.timestamps import enforce_timestamps
from octavo.server.openai.subtitles import srt, vtt

END, ZERO = 256, 260
RULE = Timestamps(first=ZERO, end_of_text=END, latest_start=5)


def decode(tokens):
    return bytes(token for token in tokens if token < END).decode(errors="replace")


def sample(tokens, finished=True):
    return CompletionOutput(0, "", list(tokens), -1.0, None, "stop" if finished else None)


def test_the_same_tokens_are_banned_as_by_transformers():
    config = transformers.GenerationConfig(
        no_timestamps_token_id=ZERO - 1, eos_token_id=END, max_initial_timestamp_index=5
    )
    theirs = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1)
    for _ in range(20):
        output = []
        while len(output) < 20:
            logits = torch.randn(ZERO + 60) * 3
            (expected,) = theirs(torch.tensor([[0, *output]]), logits[None])
            enforce_timestamps(RULE, logits, output)
            assert torch.equal(logits, expected)
            output.append(logits.argmax().item())


@pytest.mark.parametrize(
    ("tokens", "times", "resume"),
    [
        ([ZERO, 97, ZERO + 50, ZERO + 75, 98, ZERO + 100, END], [(0, 1), (1.5, 2)], None),
        ([ZERO, 97, ZERO + 50, ZERO + 50, END], [(0, 1)], 1),
        ([ZERO, 97, ZERO + 50, ZERO + 75, 98], [(0, 1)], 1),
        ([ZERO, 97, ZERO + 50], [(0, 1)], 1),
        ([ZERO + 5, 97], [(0.1, 3)], None),
        ([ZERO, 97, ZERO + 999, END], [(0, 3)], None),
    ],
)
def test_an_open_segment_is_left_to_be_read_again(tokens, times, resume):
    spans, resumes_at = timed_spans(tokens, RULE, seconds=3)
    assert ([span[:2] for span in spans], resumes_at) == (times, resume)


def test_subtitles():
    transcript = Transcript(decode, " ")
    for start, text in (3599.5, b" a < b\n\n--> c"), (0, b" Hello."), (9, b" "):
        tokens = [ZERO, *text, ZERO + 75, ZERO + 75, *b" cut"]
        transcript.add(Reading(start, sample(tokens), 0, timed_spans(tokens, RULE, 3)[0], None))
    assert transcript.text() == "Hello. a < b\n\n--> c"
    assert srt(transcript.segments()) == (
        "1\n00:00:00,000 --> 00:00:01,500\nHello.\n\n"
        "2\n00:59:59,500 --> 01:00:01,000\na < b → c\n\n"
    )
    assert vtt(transcript.segments()) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nHello.\n\n"
        "00:59:59.500 --> 01:00:01.000\na &lt; b --&gt; c\n\n"
    )


def test_a_stream_is_the_whole_text_in_whatever_order_its_windows_advance():
    rng = random.Random(0)
    for _ in range(200):
        texts = ["".join(rng.choices(" aé東", k=rng.randrange(5))) for _ in range(4)]
        windows = [[*text.encode(), END] for text in texts]
        turns = [i for i, tokens in enumerate(windows) for _ in tokens]
        rng.shuffle(turns)
        live, pieces = LiveText(Transcript(decode, " ")), []
        for step, i in enumerate(turns, 1):
            tokens = windows[i][: turns[:step].count(i)]
            pieces.append(live.add(i, sample(tokens, tokens == windows[i])))
        assert "".join(pieces) == live.text == " ".join(filter(None, map(str.strip, texts)))
