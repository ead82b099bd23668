"""Streaming an answer to the terminal. Only the answer itself goes to standard output."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from time import monotonic
from typing import Any

from octavo.cli.terminal import note, show
from octavo.core.outputs import CompletionOutput
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.frontend.async_llm import AsyncLLM
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.frontend.parsers.parser import ReplyParser, ReplySyntax
from octavo.frontend.parsers.rules import special_tokens


class Answer:
    """One answer, which is shown as it grows. It may take more than one request."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self.syntax = syntax
        self.written = ""
        """All that the model wrote, with its reasoning and markers."""
        self.content = ""
        self.tokens = 0
        self.finish_reason: str | None = None
        self._parser = ReplyParser(syntax) if syntax.markers else None
        self._is_reasoning = False

    def add(self, sample: CompletionOutput) -> None:
        self.tokens += len(sample.token_ids)
        self.finish_reason = sample.finish_reason
        # A limit may fall inside a character, which a further request then writes whole.
        text = sample.text.rstrip("\ufffd") if sample.finish_reason == "length" else sample.text
        self.written += text
        self._show(text, last=False)

    def end(self) -> None:
        """Show what was held back, and end the line."""
        self._show("", last=True)
        self._end_reasoning("\n")
        show()

    def _show(self, text: str, last: bool) -> None:
        for kind, piece in self._parser.feed(text, last) if self._parser else [("content", text)]:
            if kind == "reasoning":
                self._is_reasoning = True
                note(piece, end="")
            elif piece:
                self._end_reasoning("\n\n")
                self.content += piece
                show(piece, end="")

    def _end_reasoning(self, gap: str) -> None:
        if self._is_reasoning:
            note("", end=gap)
        self._is_reasoning = False


class Answerer:
    """A model with the user's sampling settings, over those of its generation config."""

    def __init__(self, llm: AsyncLLM, settings: dict[str, Any]) -> None:
        self.llm, self._settings = llm, settings
        limit = (llm.requests.defaults.lengths | settings).get("max_tokens")
        self.max_tokens: int | None = limit

    def complete(self, prompt: str) -> None:
        """Continue a plain text."""
        answer = Answer(ReplySyntax())
        request = self.prepare(prompt, self.max_tokens)
        self.show(answer, lambda: self.stream(request, answer))

    def prepare(self, prompt: Prompt, max_tokens: int | None) -> PreparedRequest:
        """A request for so many tokens, or with None for all that the context has room for."""
        given = self._settings | {"max_tokens": max_tokens}
        settings: dict[str, Any] = {"temperature": 0} | self.llm.requests.defaults.fill_in(given)
        params = SamplingParams(**settings, output_kind=RequestOutputKind.DELTA)
        return self.llm.prepare(prompt, params)

    def stream(self, request: PreparedRequest, answer: Answer) -> None:
        """Add a request's text to the answer. Ctrl-C aborts the request, and is raised."""
        markers = special_tokens(self.llm.requests.tokenizer, answer.syntax.markers)
        request = replace(request, markers=frozenset(markers.values()), syntax=answer.syntax)

        async def read() -> None:
            async with aclosing(self.llm.streams.run([request], monotonic())) as outputs:
                async for _, output, _ in outputs:
                    for sample in output.outputs:
                        answer.add(sample)

        asyncio.run(read())

    def show(self, answer: Answer, write: Callable[[], None]) -> None:
        """Call `write`, end the answer whatever happens, and say if a limit cut it short."""
        try:
            write()
        finally:
            answer.end()
        if answer.finish_reason != "length":
            return
        if self.max_tokens is None or answer.tokens < self.max_tokens:
            note("(The answer stops here because it filled the context.)")
        elif "max_tokens" not in self._settings:
            note(f"(The model limits answers to {self.max_tokens} tokens; see --max-tokens.)")
