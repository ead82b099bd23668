"""/tokenize and /detokenize."""

from collections.abc import Mapping
from typing import Any, ClassVar

from octavo.core.validation import Count, InvalidValue
from octavo.server.bodies import Body, Json
from octavo.server.service import Call, Endpoint, Service
from octavo.server.templates import render
from octavo.server.tools import Tools


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    tools: list[Json] | None = None
    return_token_strs: bool = False

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"chat_template": ()}


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Count]


async def tokenize(call: Call, body: TokenizeBody) -> Json:
    return await call.offload(_tokenize, call.service, body)


async def detokenize(call: Call, body: DetokenizeBody) -> Json:
    requests = call.service.llm.requests
    await call.offload(requests.check_tokens, "tokens", body.tokens)
    return {"prompt": await call.offload(requests.tokenizer.decode, body.tokens)}


def _tokenize(service: Service, body: TokenizeBody) -> Json:
    requests = service.llm.requests
    if (body.prompt is None) == (body.messages is None):
        raise InvalidValue("give either prompt or messages", "prompt")
    text = body.prompt
    if text is None:
        text = render(
            requests,
            body.messages or [],
            body.chat_template_kwargs or {},
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            tools=body.tools or None,
            calls_format=Tools(service, body.tools or [], "none", parallel=True).format,
        )["prompt"]
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    tokens = requests.tokenizer.encode(text, special)
    names = requests.tokenizer.hf.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": requests.limits.max_length,
        "tokens": tokens,
        "token_strs": names,
    }


TOKENIZE = Endpoint("/tokenize", TokenizeBody, tokenize)
DETOKENIZE = Endpoint("/detokenize", DetokenizeBody, detokenize)
