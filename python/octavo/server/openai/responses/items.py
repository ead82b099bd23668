"""From the items of a Responses request to a `Conversation`."""

import reprlib
from typing import Any, NamedTuple

import msgspec

from octavo.core.validation import InvalidValue, checked
from octavo.server.bodies import Json
from octavo.server.chat.conversation import Conversation
from octavo.server.chat.transcript import Transcript, image_part, text_part
from octavo.server.context import RequestContext
from octavo.server.openai.responses.body import ResponsesBody
from octavo.server.openai.responses.store import ResponseStore
from octavo.server.openai.responses.tools import CUSTOM_PARAMETER, Callee, Toolbox

_HOSTED_ITEMS = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "web_search_call",
)
"""The traces of tools that OpenAI ran. The answer that follows one has what came of it."""


class Exchange(NamedTuple):
    """A request, with the stored items that it refers to."""

    items: list[bytes]
    """The whole history, each item as JSON."""
    conversation: Conversation
    callees: dict[str, Callee]


def exchange_of(context: RequestContext, store: ResponseStore, body: ResponsesBody) -> Exchange:
    """Read a request. That may be slow: call this on a thread."""
    items = _history(context, store, body)
    if not items:
        raise InvalidValue("input is empty; send a text, or at least one item", "input")
    transcript, tools = Transcript(context.service), list(body.tools)
    if body.instructions:
        transcript.say("system", [text_part(body.instructions)])
    for item in map(msgspec.json.decode, items):
        if item.get("type") == "additional_tools":
            tools += checked("input", item.get("tools"), list[Json])
        elif item.get("type") not in _HOSTED_ITEMS:
            _add(transcript, item)
    toolbox = Toolbox(tools)
    conversation = Conversation(
        messages=transcript.messages(),
        tools=toolbox.chosen(body.tool_choice, body.parallel_tool_calls),
        template_variables=body.template_variables(body.reasoning.effort),
    )
    return Exchange(items, conversation, toolbox.callees)


def _history(context: RequestContext, store: ResponseStore, body: ResponsesBody) -> list[bytes]:
    items: list[bytes] = []
    if previous := body.previous_response_id:
        stored = store.get(context.tenant, previous, "previous_response_id")
        items += *stored.inputs, *stored.outputs
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for item in given:
        if item.get("type") in ("item_reference", None) and "id" in item and "role" not in item:
            items.append(store.item(context.tenant, checked("input", item["id"], str)))
        else:
            items.append(msgspec.json.encode(item))
    context.check_size(sum(map(len, items)))  # A small body can refer to a great deal.
    return items


def _add(transcript: Transcript, item: Json) -> None:
    match item:
        case {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            transcript.say(role, _parts(content or ""))
        case {"type": "reasoning"}:
            parts = _parts(item.get("content") or item.get("summary") or [])
            transcript.reason("\n".join(part.get("text", "") for part in parts))
        case {"type": "function_call", "call_id": str(call_id), "arguments": str(arguments)}:
            transcript.call(call_id, _function_name(item), arguments)
        case {"type": "custom_tool_call", "call_id": str(call_id), "input": str(text)}:
            transcript.call(call_id, _function_name(item), {CUSTOM_PARAMETER: text})
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            transcript.result(checked("input", item.get("call_id") or "", str), _parts(output))
        case _:
            raise InvalidValue(
                f"input: cannot read the item {reprlib.repr(item)}; send messages, reasoning, and "
                f"the calls and outputs of function and custom tools",
                "input",
            )


def _function_name(call: Json) -> str:
    return Callee(checked("input", call.get("name"), str), call.get("namespace")).function_name


def _parts(content: Any) -> list[Json]:
    return list(map(_part, content if isinstance(content, list) else [content]))


def _part(part: Any) -> Json:
    match part:
        case str(text) | {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url)}:
            return image_part(url)
    raise InvalidValue(
        f"input: cannot read the part {reprlib.repr(part)}; send text, or an input_image with an "
        f"image_url",
        "input",
    )
