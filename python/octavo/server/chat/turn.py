"""The model's turn in a conversation: from a prompt to a stream of updates."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import Any, TypeVar

from octavo.core.outputs import RequestOutput
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.server.chat.conversation import ChatPrompt
from octavo.server.chat.events import ChatUpdate
from octavo.server.chat.replies import ReplyDecoder, ReplyFormat
from octavo.server.context import RequestContext
from octavo.server.generation import Generation, GenerationOptions, Usage, prepare

T = TypeVar("T")


class ChatTurn:
    """Generates the replies to one conversation. Make one with `prepare`, then iterate `run`."""

    def __init__(
        self, generation: Generation, prepared: PreparedRequest, reply: ReplyFormat
    ) -> None:
        self.prepared = prepared
        self.reply = reply
        self._generation = generation

    @staticmethod
    async def prepare(
        context: RequestContext,
        options: GenerationOptions,
        prompt: ChatPrompt,
        reply: ReplyFormat,
        **settings: Any,
    ) -> "ChatTurn":
        """Refuse whatever can be refused. `settings` override the client's sampling options."""
        if "max_tokens" not in options.sampling | context.service.llm.requests.defaults.lengths:
            settings.setdefault("max_tokens", None)  # The room that is left in the context.
        (prepared,) = await prepare(context, options, [prompt.prompt], reply.constraint, **settings)
        markers = frozenset(reply.marker_tokens.values())
        prepared = replace(prepared, markers=markers, syntax=reply.syntax)
        return ChatTurn(Generation(context, options, [prepared], reply.constraint), prepared, reply)

    def run(self, render: Callable[[ChatUpdate], T]) -> AsyncGenerator[T, None]:
        """Yield what `render` makes of each update. Closing aborts the request.

        `render` gets one update at a time, and a large one on a thread.
        """
        decoders = [ReplyDecoder(self.reply) for _ in range(self.prepared.params.n)]

        def render_output(position: int, output: RequestOutput, usage: Usage) -> T:
            replies = []
            for sample in output.outputs:
                replies.append(decoders[sample.index].decode(sample))
            return render(
                ChatUpdate(replies, usage, output.prompt_token_ids, output.prompt_logprobs)
            )

        return self._generation.run(render_output)
