"""Finds a template's dialect by rendering small conversations, and seeing what comes through.

Each text in a probe is a word that begins with "probe". A way of writing the conversation passes
if the template raises nothing, shows each of those words, and prints no Python or escaped JSON.
Each probe tries the plainest way first, and goes through the same rewriting as a real conversation.
"""

import json
import re
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from itertools import product
from typing import Any

from octavo.core.options import ContentFormat
from octavo.frontend.inputs.templates.dialect import REASONING_KEYS, Dialect, Json
from octavo.frontend.parsers.formats import HERMES, ToolFormat
from octavo.frontend.parsers.recognition import (
    format_in_prompt,
    format_of_call,
    format_of_vocabulary,
)

Render = Callable[..., str]
"""Takes messages, `tools` and other variables, and gives "" if the template raises."""


def _says(role: str, word: str = "") -> Json:
    return {"role": role, "content": f"probe_{word or role}"}


def _call(name: str, call_id: str, arguments: str = '{"key": "probe_value"}') -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _round(*calls: Json, **fields: str) -> list[Json]:
    """A question, calls and their results."""
    results = [
        _says("tool", f"result{i}") | {"tool_call_id": call["id"]} for i, call in enumerate(calls)
    ]
    return [USER, {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


USER, _AGAIN = _says("user"), _says("user", "again")
_SYSTEM, _ANSWER = _says("system"), _says("assistant")
_CALL = _call("probe_called", "call00001")
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_parameter": {"type": "string", "description": "A word."}},
    "required": ["probe_parameter"],
}
_FUNCTION = {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_BARE_TOOLS = [{"type": "function", "function": {"name": "probe_tool"}}]
_THINKING = {"enable_thinking": True, "thinking": True}  # Some show no reasoning without.
_GARBLED = re.compile(r"""'(text|key)': 'probe|\\"probe_value""")


class Prober:
    """Probes one template as it is made, and keeps the result in `dialect`.

    `with_tools` says whether the conversations to come have tools, as a template may then differ.
    `tokens` are the model's added tokens.
    """

    def __init__(
        self, render: Render, with_tools: bool, tokens: Set[str], content: ContentFormat
    ) -> None:
        self._render = render
        self._tokens = tokens
        self._own_format = format_of_vocabulary(tokens)
        self._tools = _TOOLS if with_tools else None
        self.dialect = Dialect()
        self._probe_content(content)
        self._probe_tools()
        self._probe_roles()
        self._probe_calls()
        self._probe_reasoning()

    def render(self, messages: Sequence[Json], **variables: Any) -> str:
        return self._text(self.dialect, messages, self._tools, **variables)

    def tool_format(self) -> ToolFormat | None:
        """The format that the model knows, or that we teach it. None if we cannot read it."""
        native, own = self.dialect.tools == "variable", self._own_format
        if self.dialect.calls != "text":
            return self._written_format() or (None if native else own or HERMES)
        if not native:
            return own or HERMES
        return format_in_prompt(self._text(self.dialect, [USER], _TOOLS)) or own

    def with_reasoning(self) -> str:
        """Prompts with all that the template itself shows of how reasoning is marked."""
        conversations = [USER], [USER, _ANSWER, _AGAIN], _round(_CALL, reasoning="probe_reasoning")
        return "".join(self.render(each, **on) for each in conversations for on in ({}, _THINKING))

    def with_call(self, content: str) -> str:
        """What a prompt has after the user's turn, if this text and a call follow that."""
        return self.render(_round(_CALL, content=content)).rpartition(USER["content"])[2]

    def _written_format(self) -> ToolFormat | None:
        """The format in which the template writes an earlier call."""
        prompt = self._text(replace(self.dialect, tools="variable"), _round(_CALL), _TOOLS)
        reply = prompt.rpartition(USER["content"])[2]
        return format_of_call(reply, "probe_called", {"key": "probe_value"})

    def _probe_content(self, content: ContentFormat) -> None:
        if content != "auto":
            self._set(strings=content == "string")
        elif not self._shows([USER]) and self._shows([USER], strings=False):
            self._set(strings=False)
        text = {"type": "text", "text": USER["content"]}
        pictured = [USER | {"content": [{"type": "image"}, text]}]
        plain = [USER | {"content": [text]}]
        self._set(images=self._shows(pictured) and self.render(pictured) != self.render(plain))

    def _probe_roles(self) -> None:
        self._set(system=self._shows([_SYSTEM, USER]))
        self._set(repeats=self._shows([USER, _AGAIN, _ANSWER, _says("assistant", "more"), USER]))
        self._set(empty_answers=self._shows([USER, _ANSWER | {"content": ""}, _AGAIN]))
        instructed = self._instructed("system")
        # A template that moves it to the top would change the prefix with each such message.
        in_place = "probe_later" in self.render(instructed).partition(_ANSWER["content"])[2]
        self._set(later_system=in_place and self._shows(instructed))
        instructed = self._instructed("developer")
        self._set(developer=self._shows(instructed) and self._knows("developer", instructed))

    def _probe_tools(self) -> None:
        places = (each for each in ("variable", "system") if self._lists(_TOOLS, tools=each))
        self._set(tools=next(places, "text"))
        self._set(bare_tools=self._lists(_BARE_TOOLS))

    def _probe_calls(self) -> None:
        called, native = _round(_CALL), self.dialect.tools == "variable"
        for results, calls in product((True, False), ("object", "string", "text")):
            if not self._shows(called, calls=calls, results=results):
                continue
            self._set(calls=calls, results=results)
            # A model copies its earlier calls, so they must be in the format that we teach it.
            if self._tools and not (native or self._has_tokens_for_its_calls()):
                break
            self._set(results=results and (native or self._knows("tool", called)))
            self._probe_native_calls()
            return
        self._set(calls="text", results=False)

    def _has_tokens_for_its_calls(self) -> bool:
        """DeepSeek's template lists no tools. Only distilled models lack its calls' tokens."""
        form = None if self.dialect.calls == "text" else self._written_format()
        return form is not None and not self._tokens.isdisjoint(form.openers)

    def _probe_native_calls(self) -> None:
        self._set(parallel_calls=self._shows(_round(_CALL, _call("probe_next", "call00002"))))
        self._set(any_id=self._shows(_round(_call("probe_called", "call_1"))))
        self._set(any_arguments=self._shows(_round(_call("probe_called", "call00001", "{probe_x"))))
        # Gemma 4's writes the text after the results, and then ends the turn.
        said = _round(_CALL, content="probe_said")
        endings = {
            self.render(each).rpartition("probe_result")[2] for each in (said, _round(_CALL))
        }
        self._set(content_with_calls=self._shows(said) and len(endings) == 1)
        twice = self.render([*_round(_CALL), *_round(_call("probe_next", "call00002"))[1:]])
        self._set(numbers_by_turn="probe_next:0" in twice)
        self._set(user_after_results=self._shows([*_round(_CALL), _AGAIN]))
        self._set(system_before_results=self._shows([_SYSTEM, *_round(_CALL)]))

    def _probe_reasoning(self) -> None:
        # Most templates keep only the reasoning since the user's last turn.
        called = _round(_CALL, reasoning="probe_reasoning")
        for variables, key in product(({}, _THINKING), REASONING_KEYS):
            dialect = replace(self.dialect, reasoning=key)
            if _all_shown(called, self._text(dialect, called, self._tools, **variables)):
                self.dialect = dialect
                break
        if not self._shows(_round(_CALL, content="Hm.", reasoning="Well.")):
            self._set(content_with_calls=False)

    @staticmethod
    def _instructed(role: str) -> list[Json]:
        first, second, later = (_says(role, word) for word in ("first", "second", "later"))
        return [first, second, USER, _ANSWER, later, _AGAIN]

    def _set(self, **findings: Any) -> None:
        self.dialect = replace(self.dialect, **findings)

    def _shows(self, messages: Sequence[Json], **guess: Any) -> bool:
        return _all_shown(
            messages, self._text(replace(self.dialect, **guess), messages, self._tools)
        )

    def _lists(self, listed: list[Json], **guess: Any) -> bool:
        return _all_shown(listed, self._text(replace(self.dialect, **guess), [USER], listed))

    def _knows(self, role: str, messages: list[Json]) -> bool:
        """Whether a role has its own handling. Many templates print any name; models know three."""
        written = self.dialect.messages(messages, self._tools, self._own_format or HERMES)
        unheard_of = [m | {"role": "stranger"} if m["role"] == role else m for m in written]
        tools = self.dialect.tools_variable(self._tools)
        known, unknown = (self._render(each, tools=tools).lower() for each in (written, unheard_of))
        return known != unknown.replace("stranger", role)

    def _text(
        self, dialect: Dialect, messages: Sequence[Json], tools: list[Json] | None, **variables: Any
    ) -> str:
        written = dialect.messages(messages, tools, self._own_format or HERMES)
        return self._render(written, tools=dialect.tools_variable(tools), **variables)


def _all_shown(probe: Sequence[Json], text: str) -> bool:
    words = re.findall(r"probe_\w+", json.dumps(probe))
    return all(word in text for word in words) and not _GARBLED.search(text)
