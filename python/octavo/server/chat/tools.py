"""The tools that a model may call in a chat."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from octavo.core.validation import InvalidValue, checked
from octavo.server.bodies import Json

MAX_TOOLS = 1024


class Function(Struct):
    """A function that the model may call. The arguments of a `strict` one always fit."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]+\Z", max_length=128)]
    parameters: Json | None = None
    strict: bool | None = None

    @property
    def schema(self) -> Json:
        """The JSON schema of the arguments, which are always an object."""
        return {"type": "object"} | (self.parameters or {"properties": {}})


class _Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


@dataclass(frozen=True)
class Tools:
    """A conversation's tools, and how the reply may use them."""

    definitions: list[Json]
    """What the prompt lists, in the form that transformers' chat templates take."""
    functions: dict[str, Function]
    """Those that the reply may call, by name."""
    required: bool = False
    """Whether the reply must be calls."""
    parallel: bool = True
    """Whether the reply may have several calls."""

    @staticmethod
    def read(definitions: list[Json]) -> "Tools":
        """Check the definitions. The model is free to call any of them, or none."""
        return Tools(definitions, _functions(definitions))

    def with_choice(
        self, names: Sequence[str], *, required: bool = False, parallel: bool = True
    ) -> "Tools":
        """The same prompt, for a reply that may call only the named functions."""
        if required and not (self.functions and names):
            raise InvalidValue("tool_choice asks for a call, but there are no tools", "tool_choice")
        if unknown := [name for name in names if name not in self.functions]:
            raise InvalidValue(
                f"tool_choice names {reprlib.repr(unknown[0])}, which is not in tools",
                "tool_choice",
            )
        functions = {name: self.functions[name] for name in names}
        return Tools(self.definitions, functions, required, parallel)

    @property
    def restricted(self) -> bool:
        """Whether the reply may call some of the prompt's functions, but not all."""
        return 0 < len(self.functions) < len(self.definitions)


def _functions(tools: list[Json]) -> dict[str, Function]:
    functions = {}
    for tool in checked("tools", tools, Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)]):
        function = tool.function
        if function.name in functions:
            raise InvalidValue(f"tools has two functions named {function.name}", "tools")
        if function.schema["type"] != "object":
            raise InvalidValue(
                f'tools: the parameters of {function.name} must have type "object"', "tools"
            )
        functions[function.name] = function
    return functions
