"""A conversation that stays within the model's context."""

from contextlib import suppress

from octavo.cli.terminal import note
from octavo.cli.text.answers import Answer, Answerer
from octavo.core.prompts import TextPrompt
from octavo.core.validation import PromptTooLong
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.frontend.parsers.parser import ReplySyntax
from octavo.frontend.parsers.reasoning import Place


class Conversation:
    """A system message and the turns so far.

    When the context is full, even in the middle of an answer, the oldest turns go until half of it
    is free. Dropping any turn means computing the rest again, so that should be rare.
    """

    def __init__(self, answerer: Answerer, system: str | None) -> None:
        self.system = system
        self.turns: list[tuple[str, str]] = []
        """Each message of the user's, with its answer."""
        self._answerer = answerer
        self._chat = answerer.llm.requests.chat

    def ask(self, message: str) -> None:
        """Show the answer, and keep the turn. If it is interrupted, what was said is kept."""
        before = len(self.turns)
        request = self._fitting(message, "")
        answer = Answer(self._syntax(message))
        try:
            self._answerer.show(answer, lambda: self._write(request, message, answer))
        finally:
            if dropped := before - len(self.turns):
                turns = "turn was" if dropped == 1 else f"{dropped} turns were"
                note(f"(The context was full, so the oldest {turns} dropped.)")
            if answer.content:
                self.turns.append((message, answer.content))

    def check_system(self, system: str) -> None:
        """Raise `InvalidValue` if the template or the context cannot take this system message."""
        trial = Conversation(self._answerer, system)
        trial._fitting("?", "")

    def _write(self, request: PreparedRequest, message: str, answer: Answer) -> None:
        limit = self._answerer.max_tokens
        while True:
            if limit is not None and limit - answer.tokens < request.request.max_tokens:
                prompt = self._prompt(self.turns, message, answer.written)
                request = self._answerer.prepare(prompt, limit - answer.tokens)
            self._answerer.stream(request, answer)
            if answer.finish_reason != "length" or answer.tokens == limit or not self.turns:
                return
            try:
                request = self._fitting(message, answer.written, is_full=True)
            except PromptTooLong:
                return

    def _fitting(self, message: str, begun: str, is_full: bool = False) -> PreparedRequest:
        """A request for the rest of the context. If none can fit, this raises and drops nothing."""

        def without(count: int) -> PreparedRequest:
            return self._answerer.prepare(self._prompt(self.turns[count:], message, begun), None)

        if not is_full:
            with suppress(PromptTooLong):
                return without(0)
        count, request = len(self.turns), without(len(self.turns))
        with suppress(PromptTooLong):
            while count > 1:
                longer = without(count - 1)
                if len(longer.request.prompt) > longer.request.max_tokens:
                    break
                count, request = count - 1, longer
        del self.turns[:count]
        return request

    def _prompt(self, turns: list[tuple[str, str]], message: str, begun: str = "") -> TextPrompt:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for asked, answered in turns:
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": answered})
        prompt = self._chat.prompt([*messages, {"role": "user", "content": message}])
        prompt["prompt"] += begun
        return prompt

    def _syntax(self, message: str) -> ReplySyntax:
        reasoning = self._chat.template(with_tools=False).reasoning_format()
        if reasoning is None:
            return ReplySyntax(place=Place.ANSWER)
        return ReplySyntax(
            reasoning, reasoning.place_after(self._prompt([], message)["prompt"], "")
        )
