"""Conversations, and their prompts. The template is the server's; requests only set variables."""

from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.core.prompts import TextPrompt
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.templates.template import ChatTemplate
from octavo.frontend.inputs.templates.thinking import THINKING_VARIABLES
from octavo.frontend.parsers.formats import HERMES, ToolFormat
from octavo.frontend.parsers.reasoning import Place, ReasoningFormat
from octavo.server.bodies import Json
from octavo.server.chat.tools import Tools
from octavo.server.service import Service


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Everything in a request that shapes its prompt."""

    messages: list[Json]
    """In the form that `LLM.chat` takes."""
    tools: Tools
    template_variables: Json = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None


class ChatPrompt(NamedTuple):
    """A conversation as a prompt, and how the model marks calls and reasoning in its reply."""

    prompt: TextPrompt
    tools: Tools
    tool_format: ToolFormat
    reasoning: ReasoningFormat | None
    place: Place
    """Where the prompt leaves the reply."""


def render_prompt(service: Service, conversation: Conversation) -> ChatPrompt:
    """Apply the chat template. That may be slow: call this on a thread."""
    requests, tools = service.llm.requests, conversation.tools
    variables = _with_defaults(conversation.template_variables, service)
    requests.tokenizer.check_template_variables(variables)
    template = requests.chat.template(bool(tools.definitions))
    tool_format, parser = _tool_format(service, template, tools), service.options.reasoning_parser
    reasoning = template.reasoning_format(parser)
    prompt = requests.chat.prompt(
        conversation.messages,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        tools=tools.definitions or None,
        calls_format=tool_format,
        reasoning=reasoning if parser else None,
        chat_template_kwargs=variables,
    )
    if conversation.add_special_tokens is not None:
        prompt["add_special_tokens"] = conversation.add_special_tokens
    if tools.functions:  # Calls that are messages can be read only among the other messages.
        reasoning = tool_format.channels or reasoning
    begun = _begun(conversation)
    place = reasoning.place_after(prompt["prompt"], begun) if reasoning else Place.ANSWER
    return ChatPrompt(prompt, tools, tool_format, reasoning, place)


def _begun(conversation: Conversation) -> str:
    """The start of the reply that the client has written."""
    content = conversation.continue_final_message and conversation.messages[-1].get("content")
    parts = content if isinstance(content, list) else [content or ""]
    return "".join(part if isinstance(part, str) else part.get("text", "") for part in parts)


def _with_defaults(given: Json, service: Service) -> Json:
    """A request's variables over the server's. Its effort also outranks their switches."""
    defaults = service.options.default_chat_template_kwargs or {}
    outranked = THINKING_VARIABLES if "reasoning_effort" in given else frozenset()
    return {name: value for name, value in defaults.items() if name not in outranked} | given


def _tool_format(service: Service, template: ChatTemplate, tools: Tools) -> ToolFormat:
    """How the model writes calls. That must be known if the model decides whether to call."""
    options = service.options
    known = template.tool_format(options.tool_call_parser)
    if tools.functions and not tools.required and not (known and options.enable_auto_tool_choice):
        flag = "--enable-auto-tool-choice" if known else "--tool-call-parser"
        raise InvalidValue(
            f'tool_choice="auto" needs {flag} here; or use "required", or name a tool',
            "tool_choice",
        )
    return known or HERMES  # Under a grammar, any model can write any format.
