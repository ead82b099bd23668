"""Rendering a request's messages. The template is the server's; a request only sets variables."""

import inspect
from typing import Any

from octavo.core.prompts import TextPrompt
from octavo.core.validation import InvalidValue
from octavo.frontend.requests import RequestFactory
from octavo.server.bodies import Json


def render(
    requests: RequestFactory,
    messages: list[Json],
    variables: Json,
    *,
    add_generation_prompt: bool | None,
    continue_final_message: bool,
    **template_options: Any,
) -> TextPrompt:
    # Variables share their keywords with the renderer's own settings, the template among them.
    settings = inspect.signature(requests.tokenizer.hf.apply_chat_template).parameters.keys()
    if refused := variables.keys() & (settings - {"documents"}):
        raise InvalidValue(
            f"chat_template_kwargs cannot set {min(refused)}; it takes the template's variables",
            "chat_template_kwargs",
        )
    if "developer" not in str(requests.tokenizer.hf.chat_template):  # OpenAI's newer word.
        messages = [m | {"role": "system"} if m.get("role") == "developer" else m for m in messages]
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    return requests.chat_prompt(
        messages,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        chat_template_kwargs=variables,
        **template_options,
    )
