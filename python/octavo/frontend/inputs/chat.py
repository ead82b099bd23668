"""Conversations to prompts, through the model's chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from octavo.core.options import ContentFormat
from octavo.core.prompts import TextPrompt
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.processors.text import InputProcessor
from octavo.frontend.inputs.prompt_fields import NO_AUDIO, NO_VIDEO
from octavo.frontend.inputs.templates.template import ChatTemplate
from octavo.frontend.parsers.formats import ToolFormat
from octavo.frontend.parsers.reasoning import ReasoningFormat

Message = Mapping[str, Any]

_IMAGE_PARTS = "image_url", "image_pil", "image"
_REFUSED_PARTS = {
    NO_VIDEO: ("video_url", "input_video", "video"),
    NO_AUDIO: ("audio_url", "input_audio", "audio"),
}
_CACHED_TEMPLATES = 16


class Chat:
    """Renders conversations. Each template, the model's or a caller's, is probed only once."""

    def __init__(self, processor: InputProcessor, content: ContentFormat = "auto") -> None:
        self._processor = processor
        self._probed = lru_cache(_CACHED_TEMPLATES)(partial(ChatTemplate, content=content))

    def probe(self) -> None:
        """Probe the model's template now, if it has one, so that no request waits for that."""
        for with_tools in False, True:
            with suppress(InvalidValue):
                self.template(with_tools)

    def template(self, with_tools: bool, given: str | None = None) -> ChatTemplate:
        """The given template, or else the model's. A model may have another one for tools."""
        tokenizer = self._processor.tokenizer
        if not (given or tokenizer.hf.chat_template):
            raise InvalidValue(
                "this model has no chat template; give one as chat_template, or use a plain prompt",
                "messages",
            )
        if given and "{" not in given:
            raise InvalidValue(
                "chat_template must be a template's text, not a path", "chat_template"
            )
        try:
            source = given or tokenizer.hf.get_chat_template(tools=[] if with_tools else None)
        except ValueError as error:  # The model has several templates, and no default.
            raise InvalidValue(str(error), "messages") from None
        return self._probed(tokenizer, source.removeprefix("\ufeff"), with_tools)

    def prompt(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        calls_format: ToolFormat | None = None,
        reasoning: ReasoningFormat | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> TextPrompt:
        """A conversation as a prompt, with the images of its messages attached."""
        variables = dict(chat_template_kwargs or {})
        template = self.template(bool(tools), chat_template).given(variables)
        if not messages:
            raise InvalidValue("a conversation needs at least one message", "messages")
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        tokenizer, placeholder = self._processor.tokenizer, self._processor.placeholder
        images: list[Any] = []
        text = template.render(
            [_checked(message, None if placeholder is None else images) for message in messages],
            [_schema_of(tool) if callable(tool) else tool for tool in tools or ()],
            variables,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            calls_format=calls_format,
            reasoning=reasoning,
            image="" if placeholder is None else tokenizer.decode([placeholder]),
        )
        if placeholder is None:
            return {"prompt": text, "add_special_tokens": False}
        # As in transformers' processors: LLaVA's template leaves the start token to the tokenizer.
        opened = bool(tokenizer.hf.bos_token) and text.startswith(tokenizer.hf.bos_token)
        media = {"image": images}
        return {"prompt": text, "add_special_tokens": not opened, "multi_modal_data": media}


def _schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    return get_json_schema(function)


def _checked(message: Message, images: list[Any] | None) -> dict[str, Any]:
    """A checked copy of a message. Its images go to `images`, which is None for a text model.

    Content without images becomes one string, which is all that most templates can take.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidValue('each message must be a dict with a "role" and a "content"', "messages")
    if "content" not in message and message["role"] != "assistant":
        raise InvalidValue(f'a {message["role"]!r} message needs a "content"', "messages")
    if calls := message.get("tool_calls"):
        listed = calls if isinstance(calls, list | tuple) else [None]
        message = {**message, "tool_calls": list(map(_checked_call, listed))}
    if (content := message.get("content")) is None:
        content = message.get("refusal") or ""
    parts: list[Any] = content if isinstance(content, list) else [content]
    for refusal, kinds in _REFUSED_PARTS.items():
        if any(isinstance(part, Mapping) and part.get("type") in kinds for part in parts):
            raise InvalidValue(refusal, "messages")
    if not any(map(_is_image, parts)):
        return {**message, "content": "\n".join(map(_text_of, parts))}
    if images is None:
        raise InvalidValue(
            "this model takes no images; docs/guide/images.md lists those that do", "messages"
        )
    if message["role"] != "user" or calls:
        raise InvalidValue("only a user's message may have images; move them to one", "messages")
    images += map(_image_of, filter(_is_image, parts))
    shown = [{"type": "image"} if _is_image(part) else _text_part(part) for part in parts]
    return {**message, "content": shown}


def _checked_call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidValue(
            'tool_calls must be a list like [{"function": {"name": ..., "arguments": ...}}]',
            "messages",
        )
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, dict | str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {**call, "type": "function", "function": {**function, "arguments": arguments}}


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
