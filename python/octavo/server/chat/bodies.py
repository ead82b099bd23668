"""What the requests for a single reply have in common, whichever API they belong to."""

from typing import Any

from octavo.server.bodies import Body, Json
from octavo.server.chat.conversation import ChatPrompt
from octavo.server.chat.replies import ReplyFormat
from octavo.server.chat.turn import ChatTurn
from octavo.server.constraints import Constraint, blaming
from octavo.server.context import RequestContext
from octavo.server.generation import GenerationOptions

_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "ignore_eos",
)


class TurnBody(Body, kw_only=True):
    """The base of the bodies that ask for one reply. `SamplingParams` checks the ranges."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None

    def template_variables(self, reasoning_effort: str | None) -> Json:
        effort = {"reasoning_effort": reasoning_effort} if reasoning_effort else {}
        return effort | (self.chat_template_kwargs or {})

    async def turn(
        self, context: RequestContext, prompt: ChatPrompt, answer: Constraint | None, **more: Any
    ) -> ChatTurn:
        """Prepare the reply. `more` has keywords of `SamplingParams`, or None for absent ones.

        Agents ask for more tokens than most contexts hold, so `max_tokens` is clamped.
        """
        given = {name: getattr(self, name) for name in _SAMPLING} | more
        sampling = {name: value for name, value in given.items() if value is not None}
        service = context.service
        options = GenerationOptions(service, sampling, self.stream, self.cache_salt, clamp=True)
        with blaming(answer.field if answer else "tools"):
            reply = await context.offload(ReplyFormat, service, prompt, answer)
        return await ChatTurn.prepare(context, options, prompt, reply)
