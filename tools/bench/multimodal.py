#!/usr/bin/env python
"""Times Octavo and one float32 batch of transformers, in turn, from files to text.

images: questions about one picture, through `LLM.chat`.
speech: clips that espeak-ng speaks, all sent at once to `octavo serve`.
"""

import argparse
import io
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import soundfile
import soxr
import torch
import transformers
from PIL import Image, ImageDraw

from octavo import LLM, SamplingParams

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests import tiny_media
from tests.server.running import Server

QUESTIONS = [
    "What is in this picture?",
    "What colour is the roof?",
    "Is it day or night?",
    "How many windows does the house have?",
    "What is in the sky?",
    "Describe the ground.",
    "Is this a photograph or a drawing?",
    "Suggest a title for this picture.",
]
OPENINGS = [
    "The weather is very good today",
    "We are going home in the morning",
    "My brother works in a small office",
    "The children are playing in the garden",
]
ENDINGS = [
    "and I would like to have a cup of coffee before we start.",
    "so please remember to close the window when you leave.",
    "but nobody knows what is going to happen next year.",
    "and there is a lot of time to talk about the new house.",
]

Run = Callable[[int], list[str]]
"""Answers the first so many inputs, with nothing cached from an earlier run."""


def drawing(shade: int) -> bytes:
    image = Image.new("RGB", (1024, 768), (130, 200, 255 - shade))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 560, 1024, 768), "green")
    draw.ellipse((800, 60, 960, 220), "yellow")
    draw.rectangle((260, 340, 660, 620), "white")
    draw.polygon([(220, 340), (460, 150), (700, 340)], "red")
    for left in 310, 520:
        draw.rectangle((left, 400, left + 90, 490), "navy")
    return tiny_media.saved(image)


@contextmanager
def images(arguments: argparse.Namespace) -> Iterator[tuple[Run, Run]]:
    name, tokens = tiny_media.SMOLVLM, arguments.max_tokens
    size = {"size": {"longest_edge": arguments.longest_edge}}
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, padding_side="left", **size)
    our_files, their_files = itertools.tee(map(drawing, itertools.count()))

    def ours(count: int) -> list[str]:
        url = tiny_media.data_url(next(our_files))
        chats = [tiny_media.asking(question, url) for question in QUESTIONS[:count]]
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=tokens), use_tqdm=False)
        return [output.outputs[0].text for output in outputs]

    def theirs(count: int) -> list[str]:
        image = Image.open(io.BytesIO(next(their_files)))
        parts = ([{"type": "image"}, {"type": "text", "text": q}] for q in QUESTIONS[:count])
        chats = [[{"role": "user", "content": content}] for content in parts]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        inputs = processor(
            text=texts, images=[[image]] * len(texts), padding=True, return_tensors="pt"
        )
        outputs = model.generate(**inputs, do_sample=False, max_new_tokens=tokens)
        answers = outputs[:, inputs.input_ids.shape[1] :]
        return processor.batch_decode(answers, skip_special_tokens=True)

    with LLM(name, mm_processor_kwargs=size) as llm:
        yield ours, theirs


@contextmanager
def speech(arguments: argparse.Namespace) -> Iterator[tuple[Run, Run]]:
    name = tiny_media.WHISPER
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    sentences = map(", ".join, itertools.product(OPENINGS, ENDINGS))
    files = [tiny_media.recording(*tiny_media.speech(sentence)) for sentence in sentences]

    def transcribe(file: bytes) -> str:
        return server.client.audio.transcriptions.create(model=name, file=file, language="en").text

    def ours(count: int) -> list[str]:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(transcribe, files[:count]))

    def theirs(count: int) -> list[str]:
        clips = [soxr.resample(*soundfile.read(io.BytesIO(f)), 16000) for f in files[:count]]
        inputs = processor(clips, sampling_rate=16000, return_tensors="pt")
        outputs = model.generate(**inputs, language="en", task="transcribe")
        return processor.batch_decode(outputs, skip_special_tokens=True)

    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder) / "log", name, "--no-enable-prefix-caching") as server,
    ):
        yield ours, theirs


def compare(runs: tuple[Run, Run], count: int, rounds: int) -> None:
    """Print each engine's best round, after a warm-up on one input."""
    best, texts = [float("inf")] * 2, [run(1) for run in runs]
    for _ in range(rounds):
        for i, run in enumerate(runs):
            start = time.perf_counter()
            texts[i] = run(count)
            best[i] = min(best[i], time.perf_counter() - start)
    same = sum(a.strip() == b.strip() for a, b in zip(*texts, strict=True))
    print(f"Octavo: {best[0]:.2f} s; transformers: {best[1]:.2f} s; {best[1] / best[0]:.2f}x")
    print(f"{same} of {len(texts[0])} texts are the same. The first: {texts[0][0].strip()!r}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["images", "speech"])
    parser.add_argument("--count", type=int, default=16, help="at most 8 questions or 16 clips")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=32, help="of an answer about the picture")
    parser.add_argument(
        "--longest-edge", type=int, default=1024, help="1024 makes 5 tiles, and SmolVLM's 2048, 13"
    )
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with {"images": images, "speech": speech}[arguments.kind](arguments) as runs:
        compare(runs, arguments.count, arguments.rounds)


if __name__ == "__main__":
    main()
