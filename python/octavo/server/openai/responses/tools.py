"""The tools of a Responses request, as the plain functions that a model knows.

A namespace's member gets a longer name, and a custom tool one parameter for its text. A tool that
OpenAI would run is not shown to the model, which therefore never calls it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from octavo.core.validation import InvalidValue, checked
from octavo.server.bodies import Json
from octavo.server.chat.tools import Tools

CUSTOM_PARAMETER = "input"


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: list[Json] | None = None


class Toolbox:
    """A request's tools. `callees` leads from a function that the model calls to its tool."""

    def __init__(self, tools: Sequence[Json]) -> None:
        found = list(_functions(tools))
        self.callees = {callee.function_name: callee for callee, _ in found}
        self._tools = Tools.read([{"type": "function", "function": each} for _, each in found])

    def chosen(self, choice: str | Json, parallel: bool) -> Tools:
        """The tools, with what `tool_choice` allows the reply."""
        match choice:
            case str():
                names, required = [] if choice == "none" else [*self.callees], choice == "required"
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*listed]}:
                names = [name for each in listed for name in self._named(each)]
                required = mode == "required"
            case _:
                names, required, parallel = self._named(choice), True, False
        if required and not names:
            raise InvalidValue(
                "tool_choice needs a call, but of no function or custom tool; this server runs no "
                "hosted tools",
                "tool_choice",
            )
        return self._tools.with_choice(names, required=required, parallel=parallel)

    def _named(self, reference: Any) -> list[str]:
        match reference:
            case {"type": "function" | "custom", "name": str(name)}:
                return [Callee(name, reference.get("namespace")).function_name]
            case {"type": "namespace", "name": str(name)}:
                return [key for key, callee in self.callees.items() if callee.namespace == name]
        return []


def _functions(tools: Sequence[Json], within: _Tool | None = None) -> Iterator[tuple[Callee, Json]]:
    about = within.description if within else None
    for given in tools:
        kind = checked("tools", given.get("type"), str)
        if kind == "namespace" and not within:
            namespace = checked("tools", given, _Tool)
            yield from _functions(namespace.tools or (), namespace)
        elif kind in ("function", "custom"):
            tool = checked("tools", given, _Tool)
            callee = Callee(tool.name, within.name if within else None, kind == "custom")
            fields = {
                "name": callee.function_name,
                "description": "\n\n".join(filter(None, [about, tool.description])),
                "parameters": _text_parameter(tool) if callee.is_custom else tool.parameters,
                "strict": tool.strict,
            }
            about = None  # The first member introduces its namespace.
            yield callee, {name: value for name, value in fields.items() if value}


def _text_parameter(tool: _Tool) -> Json:
    description = "The tool's input, as plain text."
    if tool.format and tool.format.definition:
        description += (
            f" It must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
        )
    return {
        "type": "object",
        "properties": {CUSTOM_PARAMETER: {"type": "string", "description": description}},
        "required": [CUSTOM_PARAMETER],
    }
