"""Finds a model's format of tool calls, from what its chat template writes and from its tokens."""

from collections.abc import Set
from itertools import chain
from typing import Any

import msgspec

from octavo.frontend.parsers import formats
from octavo.frontend.parsers.formats import TOOL_FORMATS, ToolFormat, ToolParserName
from octavo.frontend.parsers.parser import ReplyParser, ReplySyntax
from octavo.frontend.parsers.reasoning import THINK_TAGS, ReasoningFormat

# Tokens that only one family has. Many have `<tool_call>`, whatever they write after it.
_OWN_TOKENS = (
    (formats.PHI, formats.PHI.markers),
    (formats.GLM45, {"<arg_key>", "<|observation|>"}),
    *(
        (each, {each.openers[0]})
        for each in (formats.KIMI, formats.GEMMA4, formats.LFM2, formats.MINIMAX_M2)
    ),
    (formats.DEEPSEEK_V3, {formats.DEEPSEEK_V3.openers[0]}),
    (formats.HARMONY, formats.HARMONY.markers),
)
# What a prompt with tools shows, where the template writes no call.
_SIGNS = (
    (formats.QWEN_XML, ("</tool_call>", "<function=")),
    (formats.GLM45, ("</tool_call>", "\n<arg_key>")),
    (formats.GLM47, ("</tool_call>", "<arg_key>")),
    (formats.HERMES, ("</tool_call>",)),
    (formats.MISTRAL, ("[AVAILABLE_TOOLS]",)),
    (formats.GRANITE, ("<|start_of_role|>",)),
    (formats.LLAMA, ("<|start_header_id|>",)),
    (formats.LFM2, ("<|im_start|>system\nList of tools: ",)),
)


def format_of_call(text: str, name: str, arguments: dict[str, Any]) -> ToolFormat | None:
    """The format in which a text has this call: to the letter, or else so that it reads back."""
    written = (each for each in TOOL_FORMATS if each.write([(name, arguments)]) in text)
    # The parser of either of Mistral's formats reads both.
    others = (each for each in TOOL_FORMATS if each != formats.MISTRAL or "[ARGS]" not in text)
    read = (each for each in others if (name, arguments) == _first_call(text, each))
    return next(chain(written, read), None)


def format_in_prompt(prompt: str) -> ToolFormat | None:
    """The format that goes with a prompt that lists tools. None if we do not know it."""
    return next((form for form, signs in _SIGNS if all(sign in prompt for sign in signs)), None)


def format_of_vocabulary(tokens: Set[str]) -> ToolFormat | None:
    """The format that a model's added tokens were made for, if they tell."""
    return next((form for form, own in _OWN_TOKENS if tokens >= own), None)


def named_format(name: ToolParserName, own: ToolFormat | None) -> ToolFormat:
    """The format of this name. Of several versions, the model's own is taken."""
    if own and name in own.names:
        return own
    return min(
        (each for each in TOOL_FORMATS if name in each.names), key=lambda f: f.names.index(name)
    )


def reasoning_of_vocabulary(tokens: Set[str]) -> ReasoningFormat | None:
    """The think tags that are among a model's added tokens."""
    return next((each for each in THINK_TAGS if tokens >= each.markers), None)


def _first_call(text: str, form: ToolFormat) -> tuple[str | None, Any] | None:
    parts = ReplyParser(ReplySyntax(form.channels, tools=form)).feed(text, last=True)
    called = [part.text for part in parts if part.kind in ("name", "arguments")]
    try:
        return (called[0], msgspec.json.decode(called[1])) if called[1:] else None
    except msgspec.DecodeError:
        return None
