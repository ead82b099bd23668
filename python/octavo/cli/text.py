"""`octavo generate` and `octavo chat`: answers streamed to the terminal."""

import asyncio
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tyro.conf import Positional

from octavo.cli.terminal import show
from octavo.core.options import EngineOptions, option
from octavo.core.prompts import Prompt, TextPrompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.system.files import reading, without_nul
from octavo.core.system.imports import importing
from octavo.core.validation import InvalidValue

if TYPE_CHECKING:
    from octavo.frontend.async_llm import AsyncLLM


@dataclass(frozen=True, kw_only=True)
class _Answering:
    """The options that `generate` and `chat` have in common."""

    temperature: float | None = option(None, "0 is greedy. Default: the model's own, or 0.")
    top_p: float | None = option(None, "Sample from this much of the probability.")
    max_tokens: int = option(256, "The most tokens in an answer.")
    engine: EngineOptions = field(default_factory=EngineOptions)

    def _open(self) -> "tuple[AsyncLLM, SamplingParams]":
        given = {name: getattr(self, name) for name in ("temperature", "top_p", "max_tokens")}
        settings = {name: value for name, value in given.items() if value is not None}
        SamplingParams(**settings)  # Refuse bad settings before the model loads.
        with importing():
            from octavo.frontend.async_llm import AsyncLLM

        llm = AsyncLLM.from_engine_args(self.engine)
        settings = {"temperature": 0} | llm.requests.defaults.fill_in(settings)
        return llm, SamplingParams(**settings, output_kind=RequestOutputKind.DELTA)


@dataclass(frozen=True, kw_only=True)
class Generate(_Answering):
    """Stream the answer to one prompt."""

    prompt: Positional[str] = field(metadata={"help": "The prompt."})
    raw: bool = option(False, "Continue the text as it is, even if the model has a chat template.")

    def run(self) -> None:
        llm, params = self._open()
        with llm:
            prompt: Prompt = self.prompt
            if prompt and llm.requests.tokenizer.hf.chat_template and not self.raw:
                prompt = llm.requests.chat.prompt([{"role": "user", "content": prompt}])
            asyncio.run(_stream(llm, prompt, params))


@dataclass(frozen=True, kw_only=True)
class Chat(_Answering):
    """Talk with a model, a line at a time. A full context drops the oldest turns. Ctrl-D ends."""

    system_prompt: str | None = option(None, "A system message to begin with.")

    def run(self) -> None:
        llm, params = self._open()
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        history: list[dict[str, str]] = []
        with llm:
            while (line := _ask()) is not None:
                if not line.strip():
                    continue
                turns = [*history, {"role": "user", "content": line}]
                prompt = llm.requests.chat.prompt(system + turns)
                while len(turns) > 1 and not _has_room(llm, prompt, self.max_tokens):
                    del turns[:2]
                    prompt = llm.requests.chat.prompt(system + turns)
                try:
                    answer = asyncio.run(_stream(llm, prompt, params))
                except InvalidValue as error:
                    print(f"octavo: {error}", file=sys.stderr)
                else:
                    history = [*turns, {"role": "assistant", "content": answer}]


def _has_room(llm: "AsyncLLM", prompt: TextPrompt, answer: int) -> bool:
    tokens = llm.requests.tokenizer.encode(prompt["prompt"], add_special_tokens=False)
    return len(tokens) + answer <= llm.requests.limits.max_length


def _ask() -> str | None:
    try:
        with reading("standard input"):
            line = without_nul(input("> " if sys.stdin.isatty() else ""), "standard input")
    except EOFError:
        return None
    return line.removeprefix("\ufeff").rstrip("\r")


async def _stream(llm: "AsyncLLM", prompt: Prompt, params: SamplingParams) -> str:
    pieces = []
    async for output in llm.generate(prompt, params):
        for sample in output.outputs:
            show(sample.text, end="")
            pieces.append(sample.text)
    show()
    return "".join(pieces)
