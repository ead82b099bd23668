"""A chat request's `tools` and `tool_choice`, checked."""

import reprlib
from typing import Annotated, Literal

from msgspec import Meta, Struct

from octavo.core.validation import InvalidValue, checked
from octavo.frontend.replies.formats import HERMES, template_source, tool_format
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


class NamedChoice(Struct):
    function: Named
    type: Literal["function"] = "function"


class Tools:
    """`functions` are those that the reply may call: none, if it may not."""

    def __init__(
        self, service: Service, tools: list[Json], choice: str | NamedChoice, parallel: bool
    ) -> None:
        functions = _functions(tools)
        self.named = isinstance(choice, NamedChoice)
        self.forced = choice not in ("none", "auto")
        self.several = parallel and not self.named
        if self.forced and not functions:
            raise InvalidValue("tool_choice asks for a call, but there are no tools", "tool_choice")
        if isinstance(choice, NamedChoice):
            if (name := choice.function.name) not in functions:
                raise InvalidValue(
                    f"tool_choice names {reprlib.repr(name)}, which is not in tools", "tool_choice"
                )
            functions = {name: functions[name]}
        self.functions = {} if choice == "none" else functions

        options = service.options
        template = template_source(service.llm.requests.tokenizer.hf.chat_template)
        known = tool_format(template, options.tool_call_parser)
        if self.functions and not self.forced and not (known and options.enable_auto_tool_choice):
            flag = "--enable-auto-tool-choice" if known else "--tool-call-parser"
            raise InvalidValue(
                f'tool_choice="auto" needs {flag} here; or use "required", or name a tool',
                "tool_choice",
            )
        self.format = known or HERMES  # Under a grammar, any model can write any format.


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
