"""/v1/responses."""

from functools import partial

from octavo.core.validation import InvalidValue
from octavo.server.bodies import Json
from octavo.server.chat.conversation import Conversation, render_prompt
from octavo.server.chat.turn import ChatTurn
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint, EventStream
from octavo.server.openai.responses.body import ResponsesBody
from octavo.server.openai.responses.envelope import ResponseEnvelope
from octavo.server.openai.responses.items import exchange_of
from octavo.server.openai.responses.store import ResponseStore
from octavo.server.openai.responses.truncation import truncated_turn

_OWN_NAMES = {
    "prompt": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
}


def endpoint(store: ResponseStore) -> Endpoint[ResponsesBody]:
    async def responses(context: RequestContext, body: ResponsesBody) -> Json | EventStream:
        exchange = await context.offload(exchange_of, context, store, body)
        conversation, prepare = exchange.conversation, partial(_turn, context, body)
        truncates = body.truncation == "auto"
        try:
            turn = await (
                truncated_turn(conversation, prepare) if truncates else prepare(conversation)
            )
        except InvalidValue as error:
            error.field = _OWN_NAMES.get(error.field or "", error.field)
            raise
        envelope = ResponseEnvelope(context, store, body, exchange, turn)
        return envelope.stream() if body.stream else await envelope.whole()

    return Endpoint("/v1/responses", ResponsesBody, responses)


async def _turn(
    context: RequestContext, body: ResponsesBody, conversation: Conversation
) -> ChatTurn:
    prompt = await context.offload(render_prompt, context.service, conversation)
    answer = await context.offload(body.constraint)
    return await body.turn(
        context, prompt, answer, max_tokens=body.max_output_tokens, logprobs=body.logprobs
    )
