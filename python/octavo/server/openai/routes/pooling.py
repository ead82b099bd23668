"""What the routes that embed, classify and score have in common."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from octavo.core.outputs import RequestOutput
from octavo.core.pooling_params import PoolingParams
from octavo.core.prompts import Prompt
from octavo.core.validation import InvalidValue, Side, Unsupported
from octavo.frontend.inputs.pooling import PoolingTask
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.server.bodies import Body, Json
from octavo.server.chat.conversation import Conversation, render_prompt
from octavo.server.chat.tools import Tools
from octavo.server.context import RequestContext
from octavo.server.openai.conversations import UNSUPPORTED_IN_PROMPTS
from octavo.server.openai.routes.completions import listed_prompts
from octavo.server.service import Service


class PoolingBody(Body, kw_only=True):
    """The base of the bodies for a model that pools."""

    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json | None = None
    cache_salt: str | None = None

    unsupported: ClassVar[Unsupported] = {**UNSUPPORTED_IN_PROMPTS, "padding": ("do_not_pad",)}

    def params(self, **more: Any) -> PoolingParams:
        return PoolingParams(
            use_activation=self.use_activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            **more,
        )


class InputBody(PoolingBody, kw_only=True):
    """The base of the bodies that take texts, token ids or one conversation."""

    input: str | list[int | str | list[int]] | None = None
    messages: list[Json] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False


async def pool_inputs(
    context: RequestContext, body: InputBody, task: PoolingTask, params: PoolingParams
) -> list[RequestOutput]:
    prompts = await context.offload(_prompts, context.service, body, task)
    context.reserve(len(prompts))
    field = "input" if body.messages is None else "messages"
    return await pool(context, body, task, prompts, params, field)


async def pool(
    context: RequestContext,
    body: PoolingBody,
    task: PoolingTask,
    prompts: Iterable[Prompt],
    params: PoolingParams,
    field: str,
) -> list[RequestOutput]:
    """Check all prompts, and then run them. `field` is the one to blame for a bad prompt."""

    def prepare() -> Iterator[PreparedRequest]:
        llm, limit = context.service.llm, context.service.options.max_request_tokens
        tokens, (salt,) = 0, context.salted([{}], body.cache_salt)
        for prompt in prompts:
            prepared = llm.prepare_pooling(
                task, prompt | salt, params, context.adapter, context.priority
            )
            if (tokens := tokens + len(prepared.request.prompt)) > limit:
                raise InvalidValue(
                    f"{field} has over {limit} tokens (max_request_tokens); split it", field
                )
            yield prepared

    try:
        batch = await context.pool.collect(prepare())
    except InvalidValue as error:
        error.field = field if error.field == "prompt" else error.field
        raise
    return await context.service.llm.streams.finish(batch, context.arrival)


def envelope(
    context: RequestContext, body: Body, id_prefix: str, outputs: list[RequestOutput]
) -> Json:
    """The fields around a response's results."""
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    return {
        "id": f"{id_prefix}-{context.id}",
        "object": "list",
        "created": int(time.time()),
        "model": body.model or context.service.names[0],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _prompts(service: Service, body: InputBody, task: PoolingTask) -> list[Prompt]:
    if (body.input is None) == (body.messages is None):
        raise InvalidValue("give either input or messages", "input")
    if body.messages is None:
        special, limit = body.add_special_tokens is not False, service.options.max_prompts
        return listed_prompts("input", body.input, special, limit)
    if task.pooling.prefix or task.pooling.conversation:
        raise InvalidValue("this model's files say how a text is framed; send input", "messages")
    conversation = Conversation(
        messages=body.messages,
        tools=Tools.read([]),
        template_variables=body.chat_template_kwargs or {},
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
    )
    return [render_prompt(service, conversation).prompt]
