"""From the fields of a chat completion to a `Conversation`."""

from typing import Literal, Protocol

from msgspec import Struct

from octavo.core.validation import InvalidValue, Unsupported
from octavo.server.bodies import Json
from octavo.server.chat.conversation import Conversation
from octavo.server.chat.tools import Tools

UNSUPPORTED_IN_PROMPTS: Unsupported = {
    "chat_template": (),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
}


class Named(Struct):
    """A function, by its name."""

    name: str


class NamedTool(Struct):
    """One of the request's tools, by its name."""

    function: Named
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    """The tools that the model may call, and whether it must call one."""

    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class ToolChoice(Struct):
    """One function that must be called, or some of the tools that may or must be."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Named | None = None
    allowed_tools: AllowedTools | None = None


class PromptFields(Protocol):
    """The fields beside `messages` that shape a prompt. A chat and /tokenize both have them."""

    tools: list[Json] | None
    documents: list[dict[str, str]] | None
    reasoning_effort: str | None
    chat_template_kwargs: Json | None
    add_generation_prompt: bool | None
    continue_final_message: bool
    add_special_tokens: bool | None


def conversation_of(
    messages: list[Json], body: PromptFields, tool_choice: str | ToolChoice, parallel: bool = True
) -> Conversation:
    named = {"documents": body.documents, "reasoning_effort": body.reasoning_effort}
    variables: Json = {name: value for name, value in named.items() if value is not None}
    return Conversation(
        messages=messages,
        tools=_chosen(Tools.read(body.tools or []), tool_choice, parallel),
        template_variables=variables | (body.chat_template_kwargs or {}),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
    )


def _chosen(tools: Tools, choice: str | ToolChoice, parallel: bool) -> Tools:
    if isinstance(choice, str):
        names = [] if choice == "none" else list(tools.functions)
        return tools.with_choice(names, required=choice == "required", parallel=parallel)
    if choice.type == "function" and choice.function:
        return tools.with_choice([choice.function.name], required=True, parallel=False)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        names = [tool.function.name for tool in allowed.tools]
        return tools.with_choice(names, required=allowed.mode == "required", parallel=parallel)
    raise InvalidValue(f'a tool_choice of type "{choice.type}" needs that key too', "tool_choice")
