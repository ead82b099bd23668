"""/tokenize and /detokenize."""

from collections.abc import Mapping
from typing import Any, ClassVar

from octavo.core.prompts import TextPrompt
from octavo.core.validation import Count, InvalidValue
from octavo.frontend.readers.text import has_media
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
    requests = call.service.llm.requests
    prompt = await call.offload(_prompt, call.service, body)
    tokenizer, reader = requests.tokenizer, requests.reader
    if has_media(prompt):
        tokens = (
            await call.service.media_lane.run(reader.read, await reader.download(prompt))
        ).tokens
    else:
        tokens = await call.offload(
            tokenizer.encode, prompt["prompt"], prompt["add_special_tokens"]
        )
    names = None
    if body.return_token_strs:
        names = await call.offload(tokenizer.hf.convert_ids_to_tokens, tokens)
    return {
        "count": len(tokens),
        "max_model_len": requests.limits.max_length,
        "tokens": tokens,
        "token_strs": names,
    }


async def detokenize(call: Call, body: DetokenizeBody) -> Json:
    requests = call.service.llm.requests
    await call.offload(requests.reader.check_tokens, "tokens", body.tokens)
    return {"prompt": await call.offload(requests.tokenizer.decode, body.tokens)}


def _prompt(service: Service, body: TokenizeBody) -> TextPrompt:
    if (body.prompt is None) == (body.messages is None):
        raise InvalidValue("give either prompt or messages", "prompt")
    prompt: TextPrompt = {"prompt": body.prompt or "", "add_special_tokens": True}
    if body.messages is not None:
        prompt = render(
            service.llm.requests,
            body.messages,
            body.chat_template_kwargs or {},
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            tools=body.tools or None,
            calls_format=Tools(service, body.tools or [], "none", parallel=True).format,
        )
    if body.add_special_tokens is not None:
        prompt["add_special_tokens"] = body.add_special_tokens
    return prompt


TOKENIZE = Endpoint("/tokenize", TokenizeBody, tokenize)
DETOKENIZE = Endpoint("/detokenize", DetokenizeBody, detokenize)
