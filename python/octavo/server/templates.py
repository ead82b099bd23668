"""Rendering a request's messages. The template is the server's; a request only sets variables."""

import inspect
from typing import Any

from octavo.core.prompts import TextPrompt
from octavo.core.validation import InvalidValue
from octavo.frontend.replies.formats import THINK_TAGS, ThinkTags
from octavo.frontend.requests import RequestFactory
from octavo.server.bodies import Json
from octavo.server.service import Service


def think_tags(service: Service) -> ThinkTags | None:
    parser = service.options.reasoning_parser
    return THINK_TAGS[parser] if parser else None


def render(
    requests: RequestFactory,
    messages: list[Json],
    variables: Json,
    **template_options: Any,
) -> TextPrompt:
    # Variables share their keywords with the renderer's own settings, the template among them.
    settings = inspect.signature(requests.tokenizer.hf.apply_chat_template).parameters.keys()
    if refused := variables.keys() & (settings - {"documents"}):
        raise InvalidValue(
            f"chat_template_kwargs cannot set {min(refused)}; it takes the template's variables",
            "chat_template_kwargs",
        )
    return requests.chat_prompt(messages, chat_template_kwargs=variables, **template_options)
