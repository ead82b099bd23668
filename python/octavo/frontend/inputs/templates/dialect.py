"""What a chat template takes, and a conversation rewritten so that it loses and refuses nothing."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile
from typing import Any, Literal

import msgspec

from octavo.frontend.parsers.formats import ToolFormat
from octavo.frontend.parsers.reasoning import ThinkTags

Json = dict[str, Any]
Content = str | list[dict[str, str]]
"""A message's content: a list of parts only if there are images in it."""

REASONING_KEYS = "reasoning_content", "reasoning", "thinking", "thought"

_INSTRUCTIONS = "system", "developer"
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What a chat template accepts. The defaults are all that OpenAI's API accepts."""

    strings: bool = True
    """Whether content may be a string. If not, it must be a list of parts."""
    images: bool = True
    """Whether the template writes the token for an image's part."""
    repeats: bool = True
    """Whether two turns in a row may have the same role."""
    empty_answers: bool = True
    """Whether an assistant's turn may hold nothing, as one that was cut off may."""
    system: bool = True
    system_before_results: bool = True
    """Whether the system message stays when a call's result ends the conversation."""
    later_system: bool = True
    """Whether any message but the first may be the system's, and then stays in its place."""
    developer: bool = True
    tools: Literal["variable", "system", "text"] = "variable"
    """Where tools go: in the variable `tools`, that key of the system message, or its text."""
    bare_tools: bool = True
    """Whether a tool may have no description and no parameters."""
    calls: Literal["object", "string", "text"] = "object"
    """The type of an earlier call's arguments, or else that the call goes in the content."""
    results: bool = True
    """Whether the template takes the role `tool`."""
    parallel_calls: bool = True
    any_id: bool = True
    """Whether a call may have any id. If not, the id must be nine letters and digits."""
    numbers_by_turn: bool = False
    """Whether the template writes a call's number itself, and counts from 0 in each turn."""
    any_arguments: bool = True
    """Whether arguments that are no JSON object may stay the string that they are."""
    content_with_calls: bool = True
    """Whether a turn with calls may have text. If not, the text joins the turn's reasoning."""
    user_after_results: bool = True
    reasoning: str | None = None
    """The key of an assistant's earlier reasoning."""

    def messages(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        form: ToolFormat,
        think_tags: ThinkTags | None = None,
        image: str = "",
    ) -> list[Json]:
        """Checked messages, as the template needs them. `image` is the text of an image's token."""
        turns = [self._with_reasoning(message, think_tags) for message in messages]
        if not self.empty_answers:
            turns = [turn for turn in turns if not _is_empty_answer(turn)]
        if form.numbered:
            turns = list(_numbered(turns, form, self.numbers_by_turn))
        turns = self._with_results([self._with_calls(turn, form) for turn in turns])
        turns = self._with_instructions(self._with_tools(turns, tools, form))
        if not self.user_after_results:
            turns = list(_with_results_answered(turns))
        if not self.repeats:
            turns = _alternating(turns)
        return [turn | {"content": self._content(turn["content"], image)} for turn in turns]

    def tools_variable(self, tools: Sequence[Json] | None) -> list[Json] | None:
        """The value for the template's variable `tools`."""
        if not tools or self.tools != "variable":
            return None
        return list(tools) if self.bare_tools else list(map(_described, tools))

    def _with_reasoning(self, message: Json, tags: ThinkTags | None) -> Json:
        plain = _without(message, *REASONING_KEYS)
        reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
        if not reasoning or message["role"] != "assistant":
            return plain
        if self.reasoning:
            return plain | {self.reasoning: reasoning}
        # The reasoning goes back into the content. A model without think tags has no place for it.
        return plain | {"content": tags.around(reasoning) + plain["content"]} if tags else plain

    def _with_calls(self, message: Json, form: ToolFormat) -> Json:
        plain = _without(message, "tool_calls")  # Templates ask whether the key is there.
        if "tool_call_id" in message:
            plain["tool_call_id"] = self._id(message["tool_call_id"])
        if not (calls := message.get("tool_calls")):
            return plain
        if self.calls == "text":
            functions = (call["function"] for call in calls)
            named = ((each["name"], _decoded(each["arguments"])) for each in functions)
            first = calls[0]["id"].rpartition(form.id_marker)[2] if form.numbered else 0
            text = form.write(named, int(first))
            return plain | {"content": f"{message['content']}\n{text}".lstrip()}
        if not self.content_with_calls:
            if self.reasoning and plain["content"]:
                said = plain.get(self.reasoning), plain["content"]
                plain[self.reasoning] = "\n".join(filter(None, said))
            plain["content"] = ""
        return plain | {"tool_calls": list(map(self._call, calls))}

    def _call(self, call: Json) -> Json:
        arguments: Json | str = _decoded(call["function"]["arguments"])
        if isinstance(arguments, str) and not self.any_arguments:
            arguments = {"arguments": arguments}
        if isinstance(arguments, dict) and self.calls == "string":
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = call | {"function": call["function"] | {"arguments": arguments}}
        return call | {"id": self._id(call["id"])} if "id" in call else call

    def _id(self, given: Any) -> Any:
        if self.any_id or re.fullmatch("[0-9A-Za-z]{9}", str(given)):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    def _with_results(self, turns: list[Json]) -> list[Json]:
        if not self.parallel_calls:
            turns = list(_one_call_a_turn(turns))
        rewritten: list[Json] = []
        for role, run in groupby(turns, lambda turn: turn["role"]):
            if role == "tool" and not self.results:
                results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
                rewritten.append({"role": "user", "content": "\n".join(results)})
            else:
                rewritten += run
        return rewritten

    def _with_tools(
        self, turns: list[Json], tools: Sequence[Json] | None, form: ToolFormat
    ) -> list[Json]:
        if not tools or self.tools == "variable":
            return turns
        example = form.write([("function_name", {"argument_name": "value"})])
        if self.tools == "system":
            listing = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False)
            instruction = {"content": f"To call a function, write:\n{example}", "tools": listing}
        else:
            listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            text = f"These functions are available:\n{listing}\nTo call one, write:\n{example}"
            instruction = {"content": text}
        own = [turn for turn in turns[:1] if turn["role"] in _INSTRUCTIONS]
        return [_merged([*own, {"role": "system", **instruction}]), *turns[len(own) :]]

    def _with_instructions(self, turns: list[Json]) -> list[Json]:
        """Turn system and developer messages into the user's, where the template takes none."""
        if not self.developer:
            turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
        system = self.system and (self.system_before_results or turns[-1]["role"] != "tool")
        if system and self.later_system:
            return turns
        opening = list(takewhile(lambda turn: turn["role"] in _INSTRUCTIONS, turns))
        rest = [
            turn | {"role": "user"} if turn["role"] in _INSTRUCTIONS else turn
            for turn in turns[len(opening) :]
        ]
        if not opening:
            return rest
        if system:
            return [_merged(opening), *rest]
        first = [turn for turn in rest[:1] if turn["role"] == "user"]
        return [_merged(opening + first) | {"role": "user"}, *rest[len(first) :]]

    def _content(self, content: Content, image: str) -> Content:
        if not (isinstance(content, str) or self.images):
            content = "\n".join(part.get("text", image) for part in content)
        return content if self.strings else _parts(content)


def _decoded(arguments: Json | str) -> Json | str:
    """The object in a string of JSON. A model's bad call is history too, and stays a string."""
    if isinstance(arguments, dict):
        return arguments
    try:
        return msgspec.json.decode(arguments.strip() or "{}", type=dict)
    except (ValueError, RecursionError):
        return arguments


def _is_empty_answer(turn: Json) -> bool:
    return turn["role"] == "assistant" and not (turn["content"].strip() or turn.get("tool_calls"))


def _described(tool: Json) -> Json:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    return tool | {
        "function": function
        | {
            "description": function.get("description") or "",
            "parameters": _NO_PARAMETERS | (function.get("parameters") or {}),
        }
    }


def _numbered(turns: list[Json], form: ToolFormat, by_turn: bool) -> Iterator[Json]:
    """The turns, with the ids that Kimi's models write: it imitates those of earlier calls."""
    ids: dict[str, str] = {}
    count = 0
    for turn in turns:
        if given := turn.get("tool_calls"):
            count, calls = 0 if by_turn else count, []
            for call in given:
                own = f"functions.{call['function']['name']}{form.id_marker}{count}"
                ids[str(call.get("id"))] = own
                calls.append(call | {"id": own})
                count += 1
            yield turn | {"tool_calls": calls}
        elif known := "tool_call_id" in turn and ids.get(str(turn["tool_call_id"])):
            yield turn | {"tool_call_id": known}
        else:
            yield turn


def _one_call_a_turn(turns: list[Json]) -> Iterator[Json]:
    """Parallel calls as if they had been made in turn, each followed by its result."""
    starts = [i for i, turn in enumerate(turns) if not i or turn["role"] != "tool"]
    for start, end in pairwise([*starts, len(turns)]):
        turn, *results = turns[start:end]
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield from (turn, *results)
            continue
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), 0))
        for place, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if place else turn) | {"tool_calls": [call]}
            yield from results[place : place + 1]
        yield from results[len(calls) :]


def _with_results_answered(turns: list[Json]) -> Iterator[Json]:
    """The turns, with a blank answer wherever the user's follows a result."""
    yield from turns[:1]
    for before, turn in pairwise(turns):
        if (before["role"], turn["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": " "}
        yield turn


def _alternating(turns: list[Json]) -> list[Json]:
    """The turns, with each run of the user's, or of the assistant's, merged into one."""
    merged: list[Json] = []
    for role, run in groupby(turns, lambda turn: None if "tool_calls" in turn else turn["role"]):
        alike = list(run)
        merged += [_merged(alike)] if role in ("user", "assistant") else alike
    return merged


def _merged(turns: list[Json]) -> Json:
    contents = [turn["content"] for turn in turns]
    fields = {key: value for turn in turns for key, value in turn.items()}
    if all(isinstance(content, str) for content in contents):
        return fields | {"content": "\n\n".join(filter(None, contents))}
    return fields | {"content": [part for content in contents for part in _parts(content)]}


def _parts(content: Content) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _without(message: Json, *keys: str) -> Json:
    return {key: value for key, value in message.items() if key not in keys}
