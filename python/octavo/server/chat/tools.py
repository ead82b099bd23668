"""A chat request's `tools` and `tool_choice`, checked."""

import reprlib
from typing import Annotated, Literal

from msgspec import Meta, Struct

from octavo.core.validation import InvalidValue, checked
from octavo.frontend.parsers.formats import HERMES
from octavo.server.bodies import Json
from octavo.server.service import Service

MAX_TOOLS = 1024


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]+\Z", max_length=128)]
    parameters: Json | None = None
    strict: bool | None = None

    @property
    def schema(self) -> Json:
        """Of its arguments, which are always an object."""
        return {"type": "object"} | (self.parameters or {"properties": {}})


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Named(Struct):
    name: str


class NamedTool(Struct):
    function: Named
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class ToolChoice(Struct):
    """One function that must be called, or some of the tools that may or must be."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Named | None = None
    allowed_tools: AllowedTools | None = None


class Tools:
    """`functions` are those that the reply may call: none, if it may not."""

    def __init__(
        self, service: Service, tools: list[Json], choice: str | ToolChoice, parallel: bool
    ) -> None:
        listed = _functions(tools)
        mode, names = (choice, list(listed)) if isinstance(choice, str) else _chosen(choice)
        self.named = mode == "named"
        self.forced = mode in ("required", "named")
        self.several = parallel and not self.named
        if self.forced and not (listed and names):
            raise InvalidValue("tool_choice asks for a call, but there are no tools", "tool_choice")
        if unknown := [name for name in names if name not in listed]:
            raise InvalidValue(
                f"tool_choice names {reprlib.repr(unknown[0])}, which is not in tools",
                "tool_choice",
            )
        self.functions = {} if mode == "none" else {name: listed[name] for name in names}
        self.restricted = 0 < len(self.functions) < len(listed)
        """Whether the prompt lists functions that a reply with calls may not call."""

        options = service.options
        known = service.llm.requests.chat.template(bool(tools)).tool_format(
            options.tool_call_parser
        )
        if self.functions and not self.forced and not (known and options.enable_auto_tool_choice):
            flag = "--enable-auto-tool-choice" if known else "--tool-call-parser"
            raise InvalidValue(
                f'tool_choice="auto" needs {flag} here; or use "required", or name a tool',
                "tool_choice",
            )
        self.format = known or HERMES  # Under a grammar, any model can write any format.


def _chosen(choice: ToolChoice) -> tuple[str, list[str]]:
    """The mode, and the names of the functions that may be called."""
    if choice.type == "function" and choice.function:
        return "named", [choice.function.name]
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        return allowed.mode, [tool.function.name for tool in allowed.tools]
    raise InvalidValue(f'a tool_choice of type "{choice.type}" needs that key too', "tool_choice")


def _functions(tools: list[Json]) -> dict[str, Function]:
    functions = {}
    for tool in checked("tools", tools, Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]):
        function = tool.function
        if function.name in functions:
            raise InvalidValue(f"tools has two functions named {function.name}", "tools")
        if function.schema["type"] != "object":
            raise InvalidValue(
                f'tools: the parameters of {function.name} must have type "object"', "tools"
            )
        functions[function.name] = function
    return functions
