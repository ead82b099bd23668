"""How each family of models writes tool calls and reasoning."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

ToolParserName = Literal["hermes", "llama3_json", "mistral", "granite"]
ReasoningParserName = Literal["deepseek_r1", "qwen3", "mistral"]


class ThinkTags(NamedTuple):
    opening: str
    closing: str


THINK_TAGS: dict[ReasoningParserName, ThinkTags] = {
    "deepseek_r1": ThinkTags("<think>", "</think>"),
    "qwen3": ThinkTags("<think>", "</think>"),
    "mistral": ThinkTags("[THINK]", "[/THINK]"),
}


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A run of calls is `opening call (between call)* closing`, and a call `head arguments tail`.

    That is how we write calls, into a prompt or a grammar. Reading them is more forgiving.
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


def template_source(template: str | dict[str, str] | None) -> str:
    """The text of a tokenizer's chat template, or of all its named ones."""
    return "\n".join(template.values()) if isinstance(template, dict) else template or ""


def tool_format(template: str, name: ToolParserName | None = None) -> ToolFormat | None:
    """The named format, or else the one that a chat template teaches. None if we do not know it."""
    name = name or _taught_by(template)
    mistral = MISTRAL_V11 if "[ARGS]" in template else MISTRAL
    return next((each for each in (HERMES, LLAMA, GRANITE, mistral) if each.name == name), None)


def _taught_by(template: str) -> ToolParserName | None:
    if "tools" not in template:
        return "hermes"  # It teaches none, so we do: see `prompting`.
    if "[TOOL_CALLS]" in template:
        return "mistral"
    if "</tool_call>" in template:  # Some put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else "hermes"
    if "<|start_of_role|>" in template:
        return "granite"
    return "llama3_json" if "<|start_header_id|>" in template else None
