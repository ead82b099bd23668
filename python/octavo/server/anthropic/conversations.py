"""From the fields of a Messages request to a `Conversation`."""

import reprlib
from collections.abc import Iterator
from typing import Any

from octavo.core.validation import InvalidValue
from octavo.server.anthropic.bodies import Content, CountTokensBody, Message
from octavo.server.anthropic.signatures import hidden_in
from octavo.server.anthropic.tools import tools_of
from octavo.server.bodies import Json
from octavo.server.chat.conversation import Conversation
from octavo.server.chat.transcript import Transcript, image_part, text_part
from octavo.server.service import Service

_BILLING_LINE = "x-anthropic-billing-header:"


def conversation_of(service: Service, body: CountTokensBody) -> Conversation:
    transcript = Transcript(service)
    if system := list(_without_billing(_parts(body.system))):
        transcript.say("system", system)
    for message in body.messages:
        _add(transcript, message)
    messages = transcript.messages()
    last = messages[-1] if messages else {}
    begun = last.get("role") == "assistant" and "tool_calls" not in last
    if begun and not last["content"]:
        del messages[-1]
    return Conversation(
        messages=messages,
        tools=tools_of(body),
        template_variables=body.template_variables(body.reasoning_effort),
        continue_final_message=begun and bool(last["content"]),
    )


def _without_billing(parts: list[Json]) -> Iterator[Json]:
    """Claude Code's first line differs between requests, so no prefix after it would be cached."""
    for part in parts:
        if not part.get("text", "").startswith(_BILLING_LINE):
            yield part
        elif rest := part["text"].partition("\n")[2].lstrip("\r\n"):
            yield text_part(rest)


def _add(transcript: Transcript, message: Message) -> None:
    """Add a message. Results come before its other blocks, as they must follow their calls."""
    said: list[Json] = []
    blocks = [text_part(message.content)] if isinstance(message.content, str) else message.content
    for block in blocks:
        match message.role, block:
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                transcript.reason(text or hidden_in(str(block.get("signature"))))
            case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                transcript.call(call_id, name, block.get("input") or {})
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                failed = [text_part("The call failed.")] if block.get("is_error") else []
                transcript.result(call_id, failed + _parts(block.get("content") or ""))
            case "assistant", {"type": str(kind)} if _is_only_for_anthropic(kind):
                continue
            case "system", {"type": "tool_addition" | "tool_removal"}:
                continue  # `tools_of` reads these.
            case _:
                said += _parts([block])
    if said:
        transcript.say(message.role, said)


def _is_only_for_anthropic(kind: str) -> bool:
    """Whether a block is its encrypted reasoning, or the trace of a tool that it ran."""
    return kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result"))


def _parts(content: Content) -> list[Json]:
    blocks = content if isinstance(content, list) else [text_part(content)]
    return [part for block in blocks for part in _parts_of(block)]


def _parts_of(block: Any) -> list[Json]:
    match block:
        case {"type": "text", "text": str(text)}:
            return [text_part(text)] if text else []
        case {"type": "image", "source": {"media_type": str(media_type), "data": str(data)}}:
            return [image_part(f"data:{media_type};base64,{data}")]
        case {"type": "image", "source": {"url": str(url)}}:
            return [image_part(url)]
        case (
            {"type": "document", "source": {"type": "text", "data": content}}
            | {"type": "document", "source": {"type": "content", "content": content}}
            | {"type": "search_result", "content": content}
        ):
            about = (block.get(key) for key in ("title", "source", "context"))
            return [text_part(each) for each in about if isinstance(each, str)] + _parts(content)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [text_part(f"The tool {name} is available.")]
    raise InvalidValue(
        f"messages: cannot read the block {reprlib.repr(block)}; send text, an image by its data "
        f"or URL, a document of text, or thinking, tool_use and tool_result in their own turns",
        "messages",
    )
