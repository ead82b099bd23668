"""The request bodies of the Messages API."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.core.validation import Positive
from octavo.server.bodies import Json
from octavo.server.chat.bodies import TurnBody
from octavo.server.constraints import Constraint, blaming

Content = str | list[Json]


class Message(Struct):
    """One turn of the conversation. The system may have turns too."""

    role: Literal["user", "assistant", "system"]
    content: Content


class Tool(Struct):
    """A tool of the client's own, or by its `type` one that only Anthropic can define or run."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None


class ToolUse(Struct):
    """Whether the model may call a tool, must call any, must call a named one, or must not."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    """Whether the model reasons, and whether the client wants to read it."""

    type: str
    display: str | None = None


class OutputFormat(Struct):
    """The JSON schema of the answer."""

    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    """How hard the model reasons, and the form of its answer."""

    effort: str | None = None
    format: OutputFormat | None = None


class Thread(Struct):
    """Asks the server to hold a conversation, or sends only what is new in one that it holds."""

    type: Literal["create", "continue"]


class CountTokensBody(TurnBody, kw_only=True):
    """A conversation to measure."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    system: Content = ""
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolUse = field(default_factory=ToolUse)
    thinking: Thinking | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    thread: Thread | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
    }

    @property
    def reasoning_effort(self) -> str | None:
        """None leaves it to the model's template."""
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "high"


class MessagesBody(CountTokensBody, kw_only=True):
    """A conversation to continue."""

    max_tokens: Positive
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None
    """Where older clients put `output_config.format`."""

    def constraint(self) -> Constraint | None:
        if (form := self.output_config.format or self.output_format) is None:
            return None
        with blaming("output_config"):
            return Constraint(StructuredOutputsParams(json=form.schema), "output_config")
