"""How each family of models writes tool calls and reasoning."""

import json
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

ToolParserName = Literal["hermes", "llama3_json", "mistral", "granite"]
ReasoningParserName = Literal["deepseek_r1", "qwen3", "mistral"]


class ThinkTags(NamedTuple):
    """The markers that a model writes before and after its reasoning."""

    opening: str
    closing: str

    def around(self, reasoning: str) -> str:
        """The start of a reply with this reasoning."""
        return f"{self.opening}\n{reasoning}\n{self.closing}\n\n"


THINK_TAGS: dict[ReasoningParserName, ThinkTags] = {
    "deepseek_r1": ThinkTags("<think>", "</think>"),
    "qwen3": ThinkTags("<think>", "</think>"),
    "mistral": ThinkTags("[THINK]", "[/THINK]"),
}


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a family of models writes tool calls.

    A run of calls is `opening call (between call)* closing`, and a call `head arguments tail`.
    Prompts and grammars follow that exactly; the parser is more forgiving.
    """

    name: ToolParserName
    openers: tuple[str, ...]
    """The markers that announce calls."""
    inner_markers: tuple[str, ...] = ()
    bare: str = ""
    """A character that may begin calls without any marker, at the start of a reply."""
    opening: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    between: str = ", "
    closing: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.openers + self.inner_markers

    def head_of(self, function: str) -> str:
        return self.head.replace("NAME", function)

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """The text of some calls, each given as a function's name and its arguments."""
        written = (
            self.head_of(name) + json.dumps(arguments, ensure_ascii=False) + self.tail
            for name, arguments in calls
        )
        return self.opening + self.between.join(written) + self.closing


HERMES = ToolFormat(
    name="hermes",
    openers=("<tool_call>",),
    inner_markers=("</tool_call>",),
    opening="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
LLAMA = ToolFormat(
    name="llama3_json",
    openers=("<|python_tag|>",),
    bare="{",
    head='{"name": "NAME", "parameters": ',
    between="; ",
)
GRANITE = ToolFormat(
    name="granite",
    openers=("<|tool_call|>", "<tool_call>"),
    bare="[",
    opening="<|tool_call|>[",
    closing="]",
)
PHI = replace(
    GRANITE,
    openers=("<|tool_call|>",),
    inner_markers=("<|/tool_call|>",),
    closing="]<|/tool_call|>",
)
MISTRAL = ToolFormat(
    name="mistral",
    openers=("[TOOL_CALLS]",),
    inner_markers=("[CALL_ID]", "[ARGS]"),
    opening="[TOOL_CALLS][",
    closing="]",
)
MISTRAL_V11 = replace(
    MISTRAL, opening="[TOOL_CALLS]", head="NAME[ARGS]", tail="", between="[TOOL_CALLS]", closing=""
)


def named_format(name: ToolParserName, prompt: str) -> ToolFormat:
    """The format of this name, in the version that a prompt with a call shows."""
    mistral = MISTRAL_V11 if "[ARGS]" in prompt else MISTRAL
    return next(each for each in (HERMES, LLAMA, GRANITE, mistral) if each.name == name)


def format_in_prompt(prompt: str) -> ToolFormat | None:
    """The format that a prompt with tools and a call teaches. None if we do not know it."""
    if "[TOOL_CALLS]" in prompt:
        return named_format("mistral", prompt)
    if "</tool_call>" in prompt:  # Some put XML between the same tags.
        return None if "<function=" in prompt or "<arg_key>" in prompt else HERMES
    if "<|start_of_role|>" in prompt:
        return GRANITE
    return LLAMA if "<|start_header_id|>" in prompt else None


def format_of_vocabulary(added_tokens: Set[str]) -> ToolFormat:
    """The format that we teach a model whose template teaches none."""
    return PHI if added_tokens >= set(PHI.markers) else HERMES
