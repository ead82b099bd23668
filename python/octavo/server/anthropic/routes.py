"""/v1/messages and /v1/messages/count_tokens."""

from contextlib import suppress
from typing import Any

from octavo.core.validation import InvalidValue, PromptTooLong
from octavo.server import tokens
from octavo.server.anthropic.bodies import CountTokensBody, MessagesBody
from octavo.server.anthropic.conversations import conversation_of
from octavo.server.anthropic.replies import MessageWriter
from octavo.server.bodies import Json
from octavo.server.chat.conversation import ChatPrompt, render_prompt
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint, EventStream
from octavo.server.errors import ApiError
from octavo.server.service import Service


async def messages(context: RequestContext, body: MessagesBody) -> Json | EventStream:
    prompt = await context.offload(_prompt, context.service, body)
    answer, stop = await context.offload(body.constraint), body.stop_sequences or None
    try:
        turn = await body.turn(context, prompt, answer, max_tokens=body.max_tokens, stop=stop)
    except PromptTooLong as error:
        raise await _too_long(context, prompt, error) from None
    writer = MessageWriter(context, body, turn)
    return writer.stream() if body.stream else await writer.whole()


async def count_tokens(context: RequestContext, body: CountTokensBody) -> Json:
    prompt = await context.offload(_prompt, context.service, body)
    return {"input_tokens": await tokens.count_tokens(context, prompt.prompt)}


def _prompt(service: Service, body: CountTokensBody) -> ChatPrompt:
    if body.thread and body.thread.type == "continue":  # The SDK then sends it all by itself.
        message = "this server holds no threads; send the whole conversation"
        raise ApiError(404, message, "thread", "thread_not_found")
    return render_prompt(service, conversation_of(service, body))


async def _too_long(
    context: RequestContext, prompt: ChatPrompt, error: PromptTooLong
) -> InvalidValue:
    """The wording on which Claude Code compacts its history, by as much as the numbers differ."""
    length, most = error.length, error.limit - 1  # The reply needs a token too.
    if length is None:
        with suppress(InvalidValue):
            length = await tokens.count_tokens(context, prompt.prompt)
    if length is None or length <= most:
        return InvalidValue(f"prompt is too long. {error}", "messages")
    return InvalidValue(
        f"prompt is too long: {length} tokens > {most} maximum; shorten it, or raise the "
        f"server's max_model_len or kv_cache_memory_bytes",
        "messages",
    )


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint("/v1/messages", MessagesBody, messages),
    Endpoint("/v1/messages/count_tokens", CountTokensBody, count_tokens),
]
