"""/tokenize and /detokenize."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

import msgspec

from octavo.core.prompts import TextPrompt
from octavo.core.validation import Count, InvalidValue, Unsupported
from octavo.server.bodies import Body, Json
from octavo.server.chat.conversation import render_prompt
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint
from octavo.server.openai.conversations import UNSUPPORTED_IN_PROMPTS, conversation_of
from octavo.server.service import Service
from octavo.server.tokens import token_runs


class TokenizeBody(Body, kw_only=True):
    """A text or a conversation to tokenise."""

    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    tools: list[Json] | None = None
    return_token_strs: bool = False

    unsupported: ClassVar[Unsupported] = UNSUPPORTED_IN_PROMPTS


class DetokenizeBody(Body, kw_only=True):
    """Token ids to turn into text."""

    tokens: list[Count]


async def tokenize(context: RequestContext, body: TokenizeBody) -> Json:
    service, requests = context.service, context.service.llm.requests
    prompt = await context.offload(_prompt, service, body)
    runs = await token_runs(context, prompt)
    encoded = await context.pool.collect(_encoded(service, body, runs))
    names = (each.names for each in encoded)
    return {
        "count": sum(each.length for each in encoded),
        "max_model_len": requests.limits.max_length,
        "tokens": await context.offload(_joined, (each.tokens for each in encoded)),
        "token_strs": await context.offload(_joined, names) if body.return_token_strs else None,
    }


class _EncodedTokens(NamedTuple):
    """Some of a text's tokens, as JSON arrays. Python's objects would take far more memory."""

    length: int
    tokens: bytes
    names: bytes


def _encoded(
    service: Service, body: TokenizeBody, runs: Iterable[list[int]]
) -> Iterator[_EncodedTokens]:
    tokenizer, limit = service.llm.requests.tokenizer, service.options.max_request_tokens
    count = 0
    for run in filter(None, runs):
        if (count := count + len(run)) > limit:
            raise InvalidValue(
                f"the text has over {limit} tokens (max_request_tokens); split it",
                "prompt" if body.messages is None else "messages",
            )
        names = tokenizer.hf.convert_ids_to_tokens(run) if body.return_token_strs else []
        yield _EncodedTokens(len(run), msgspec.json.encode(run), msgspec.json.encode(names))


def _joined(arrays: Iterable[bytes]) -> msgspec.Raw:
    """Several JSON arrays joined into one."""
    return msgspec.Raw(b"[%b]" % b",".join(memoryview(array)[1:-1] for array in arrays))


async def detokenize(context: RequestContext, body: DetokenizeBody) -> Json:
    requests = context.service.llm.requests
    await context.offload(requests.processor.check_tokens, "tokens", body.tokens)
    return {"prompt": await context.offload(requests.tokenizer.decode, body.tokens)}


def _prompt(service: Service, body: TokenizeBody) -> TextPrompt:
    if (body.prompt is None) == (body.messages is None):
        raise InvalidValue("give either prompt or messages", "prompt")
    if body.messages is not None:
        return render_prompt(service, conversation_of(body.messages, body, "none")).prompt
    return {"prompt": body.prompt or "", "add_special_tokens": body.add_special_tokens is not False}


TOKENIZE = Endpoint("/tokenize", TokenizeBody, tokenize)
DETOKENIZE = Endpoint("/detokenize", DetokenizeBody, detokenize)
