"""Rendering a request's messages. The template is the server's; a request only sets variables."""

import inspect
from typing import Protocol

from octavo.core.prompts import TextPrompt
from octavo.core.validation import InvalidValue
from octavo.frontend.parsers.formats import THINK_TAGS, ThinkTags, ToolFormat
from octavo.server.bodies import Json
from octavo.server.service import Service


class Conversation(Protocol):
    """The fields beside `messages` that shape a prompt. A chat and /tokenize both have them."""

    tools: list[Json] | None
    documents: list[dict[str, str]] | None
    reasoning_effort: str | None
    chat_template_kwargs: Json | None
    add_generation_prompt: bool | None
    continue_final_message: bool


def think_tags(service: Service) -> ThinkTags | None:
    parser = service.options.reasoning_parser
    return THINK_TAGS[parser] if parser else None


def render(
    service: Service, messages: list[Json], body: Conversation, calls_format: ToolFormat
) -> TextPrompt:
    requests = service.llm.requests
    named = {"documents": body.documents, "reasoning_effort": body.reasoning_effort}
    variables: Json = {name: value for name, value in named.items() if value is not None}
    variables |= body.chat_template_kwargs or {}
    # Variables share their keywords with the renderer's own settings, the template among them.
    settings = inspect.signature(requests.tokenizer.hf.apply_chat_template).parameters.keys()
    if refused := variables.keys() & (settings - {"documents"}):
        raise InvalidValue(
            f"chat_template_kwargs cannot set {min(refused)}; it takes the template's variables",
            "chat_template_kwargs",
        )
    return requests.chat.prompt(
        messages,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        tools=body.tools or None,
        calls_format=calls_format,
        think_tags=think_tags(service),
        chat_template_kwargs=variables,
    )
