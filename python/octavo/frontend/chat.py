"""Conversations to prompts, through the model's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from octavo.core.prompts import TextPrompt
from octavo.core.validation import InvalidValue
from octavo.frontend.replies.formats import HERMES, ToolFormat, template_source, tool_format
from octavo.frontend.replies.prompting import with_tools
from octavo.frontend.tokenizer import Tokenizer

Message = Mapping[str, Any]


_IMAGE_PARTS = "image_url", "image_pil", "image"


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    placeholder: int | None,
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    tools: list[dict[str, Any]] | None = None,
    calls_format: ToolFormat | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> TextPrompt:
    """`placeholder` is the token that stands for an image, if the model takes any."""
    if not (chat_template or tokenizer.hf.chat_template):
        raise InvalidValue(
            "this model has no chat template; give one as chat_template, or use a plain prompt",
            "messages",
        )
    if chat_template and "{" not in chat_template:
        raise InvalidValue("chat_template must be a template's text, not a path", "chat_template")
    if not messages:
        raise InvalidValue("a conversation needs at least one message", "messages")
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    template = template_source(chat_template or tokenizer.hf.chat_template)
    calls_format = calls_format or tool_format(template) or HERMES
    images: list[Any] = []
    checked = [_checked(message, None if placeholder is None else images) for message in messages]
    conversation = with_tools(checked, tools, template, calls_format)
    if placeholder is not None:
        marker = None if "image" in template else tokenizer.decode([placeholder])
        conversation = [
            each | {"content": _shown(each["content"], marker)} for each in conversation
        ]
    try:
        text = tokenizer.hf.apply_chat_template(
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
    if placeholder is None:
        return {"prompt": text, "add_special_tokens": False}
    # As in transformers' processors: LLaVA's template leaves the start token to the tokenizer.
    opened = bool(tokenizer.hf.bos_token) and text.startswith(tokenizer.hf.bos_token)
    return {"prompt": text, "add_special_tokens": not opened, "multi_modal_data": {"image": images}}


def _checked(message: Message, images: list[Any] | None) -> dict[str, Any]:
    """Its images go to `images`. Without any, its content becomes one string, which is all that
    most templates can take.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidValue('each message must be a dict with a "role" and a "content"', "messages")
    if "content" not in message and message["role"] != "assistant":
        raise InvalidValue(f'a {message["role"]!r} message needs a "content"', "messages")
    if (content := message.get("content")) is None:
        content = message.get("refusal") or ""
    parts: list[Any] = content if isinstance(content, list) else [content]
    if not any(map(_is_image, parts)):
        return {**message, "content": "\n".join(map(_text_of, parts))}
    if images is None:
        raise InvalidValue(
            "this model takes no images; docs/images.md lists those that do", "messages"
        )
    if message["role"] != "user" or message.get("tool_calls"):
        raise InvalidValue("only a user's message may have images; move them to one", "messages")
    images += map(_image_of, filter(_is_image, parts))
    listed = [{"type": "image"} if _is_image(part) else _text_part(part) for part in parts]
    return {**message, "content": listed}


def _shown(content: str | list[dict[str, str]], marker: str | None) -> Any:
    """Parts for a template that knows images. Any other gets text, with `marker` for each."""
    parts = [_text_part(content)] if isinstance(content, str) else content
    return parts if marker is None else "\n".join(part.get("text", marker) for part in parts)


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS


def _image_of(part: Mapping[str, Any]) -> Any:
    given = part.get(part["type"], part)  # transformers puts "url" beside the type.
    if (image := given.get("url") if isinstance(given, Mapping) else given) is None:
        raise InvalidValue(
            'an image must be like {"type": "image_url", "image_url": {"url": "..."}}', "messages"
        )
    return image


def _text_part(part: Any) -> dict[str, str]:
    return {"type": "text", "text": _text_of(part)}


def _text_of(part: Any) -> str:
    text = part
    if isinstance(part, Mapping):
        text = part.get("refusal" if part.get("type") == "refusal" else "text")
    if not isinstance(text, str):
        raise InvalidValue(
            'content must be a string, or parts like {"type": "text", "text": "..."}', "messages"
        )
    return text
