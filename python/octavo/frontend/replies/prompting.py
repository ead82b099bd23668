"""Tools, earlier calls and their results, put into the text of a chat whose template drops them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from octavo.core.validation import InvalidValue
from octavo.frontend.replies.formats import ToolFormat

Json = dict[str, Any]


def with_tools(
    messages: list[Json], tools: list[Json] | None, template: str, form: ToolFormat
) -> list[Json]:
    """The messages, whose content is text already, as this template needs them."""
    messages = [_with_calls(message, "tool_calls" in template, form) for message in messages]
    if "tools" in template:
        return messages
    messages = _with_results_as_text(messages)
    if not tools:
        return messages
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = form.write([("function_name", {"argument_name": "value"})])
    lesson = f"These functions are available:\n{listing}\nTo call one, write:\n{example}"
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": lesson}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{lesson}"}, *messages[1:]]


def _with_calls(message: Json, template_shows_calls: bool, form: ToolFormat) -> Json:
    # Templates ask whether the key is there, so an empty one must go.
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    if not (given := message.get("tool_calls")):
        return plain
    calls = [_decoded(call) for call in (given if isinstance(given, list) else [None])]
    if template_shows_calls:
        return plain | {"tool_calls": calls}
    text = form.write((call["function"]["name"], call["function"]["arguments"]) for call in calls)
    return plain | {"content": f"{message['content']}\n{text}".lstrip()}


def _decoded(call: Any) -> Json:
    """OpenAI's arguments are a string of JSON. Templates expect the value."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidValue(
            'tool_calls must be a list like [{"function": {"name": ..., "arguments": ...}}]',
            "messages",
        )
    arguments: Any = function.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):  # A model's bad call is history too.
        arguments = json.loads(arguments)
    return {**call, "function": {**function, "arguments": arguments}}


def _with_results_as_text(messages: list[Json]) -> list[Json]:
    """Each run of tool results as one turn of the user's, since roles may have to alternate."""
    turns = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += run
    return turns
