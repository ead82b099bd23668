"""Conversations to prompts, through the model's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from octavo.core.validation import InvalidValue
from octavo.frontend.replies.formats import HERMES, ToolFormat, template_source, tool_format
from octavo.frontend.replies.prompting import with_tools
from octavo.frontend.tokenizer import Tokenizer

Message = Mapping[str, Any]


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: list[dict[str, Any]] | None = None,
    calls_format: ToolFormat | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> str:
    """The prompt's text, with whatever special tokens it needs: encode it without adding any."""
    if not (chat_template or tokenizer.hf.chat_template):
        raise InvalidValue(
            "this model has no chat template; give one as chat_template, or use a plain prompt",
            "messages",
        )
    if chat_template and "{" not in chat_template:
        raise InvalidValue("chat_template must be a template's text, not a path", "chat_template")
    if not messages:
        raise InvalidValue("a conversation needs at least one message", "messages")
    template = template_source(chat_template or tokenizer.hf.chat_template)
    calls_format = calls_format or tool_format(template) or HERMES
    conversation = with_tools(list(map(_flattened, messages)), tools, template, calls_format)
    try:
        return tokenizer.hf.apply_chat_template(
            conversation,
            tokenize=False,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            **(chat_template_kwargs or {}),
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise InvalidValue(
            f"the chat template refused these messages: {error}", "messages"
        ) from None


def _flattened(message: Message) -> dict[str, Any]:
    """The message with its content as one string, which is all that most templates can take."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidValue('each message must be a dict with a "role" and a "content"', "messages")
    if "content" not in message and message["role"] != "assistant":
        raise InvalidValue(f'a {message["role"]!r} message needs a "content"', "messages")
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    return {**message, "content": "\n".join(map(_text_of, parts))}


def _text_of(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise InvalidValue(
            'content must be a string, or parts like {"type": "text", "text": "..."}', "messages"
        )
    return text
