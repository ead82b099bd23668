"""How each family of models writes tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from octavo.frontend.parsers.notations import Literals, Notation, Tags, json_text
from octavo.frontend.parsers.reasoning import (
    HARMONY_CHANNELS,
    MUSE_CHANNELS,
    Channels,
    markers_in,
)

ToolParserName = Literal[
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "granite4",
    "hermes",
    "kimi_k2",
    "lfm2",
    "llama3_json",
    "llama4_json",
    "mimo",
    "minimax",
    "minimax_m2",
    "mistral",
    "muse_glimmer",
    "openai",
    "phi4_mini_json",
    "qwen3_coder",
    "qwen3_xml",
    "qwen4",
    "seed_oss",
    "step3p5",
]


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a family of models writes tool calls.

    A run of calls is `opening call (between call)* closing`, and a call `head arguments tail`.
    Prompts and grammars follow that exactly; the parser is more forgiving.
    """

    names: tuple[ToolParserName, ...]
    """The values of `--tool-call-parser` that choose it, which are vLLM's."""
    openers: tuple[str, ...] = ()
    """The markers that announce calls, each in place of the first, which begins `opening`."""
    bare: str = ""
    """A character that may begin calls without any marker, at the start of a reply."""
    opening: str = ""
    head: str = '{"name": "NAME", "arguments": '
    notation: Notation | None = None
    """Of the arguments. None for a JSON object."""
    tail: str = "}"
    between: str = ", "
    closing: str = ""
    stray_head: str = ""
    """The start of a head, if the model is known to leave out the opening before it."""
    id_marker: str = ""
    """What may follow the name, with the call's id after it."""
    numbered: bool = False
    """Whether that id is always there, and counts the conversation's calls."""
    channels: Channels | None = None
    """Set if each call is a message of its own, whose header is in `head`."""
    message: "ToolFormat | None" = None
    """The format of such a message's text. None if that is just the arguments."""
    parallel: bool = True
    """Whether a reply can have several calls. It cannot if `between` would end it."""
    other_markers: tuple[str, ...] = ()

    @cached_property
    def markers(self) -> frozenset[str]:
        """All that may be a special token, and must then reach the parser."""
        texts = self.opening, self.head, self.tail, self.between, self.closing, self.id_marker
        found = markers_in(*self.openers, *texts, *(self.notation.texts if self.notation else ()))
        return found.union(self.other_markers)

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object, with the name in it."""
        return self.head.startswith("{")

    def head_of(self, function: str, number: str = "0") -> str:
        label = self.id_marker + number if self.numbered else ""
        return self.head.replace("NAME", function + label)

    def write(self, calls: Iterable[tuple[str, Any]], first_number: int = 0) -> str:
        """The text of some calls, each given as a function's name and its arguments."""
        written = (
            self.head_of(name, str(number)) + self._arguments(arguments) + self.tail
            for number, (name, arguments) in enumerate(calls, first_number)
        )
        return self.opening + self.between.join(written) + self.closing

    def _arguments(self, arguments: Any) -> str:
        if not self.notation:
            return json_text(arguments)
        named = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        return self.notation.write(named)


def _each_within(opening: str, closing: str, **fields: Any) -> ToolFormat:
    """A format that has an opening and a closing around each call, on a line of its own."""
    between = f"{closing}\n{opening}"
    openers = (opening.strip(),)
    return ToolFormat(openers=openers, opening=opening, between=between, closing=closing, **fields)


def _all_within(opening: str, closing: str, between: str = "", **fields: Any) -> ToolFormat:
    """A format that has one opening and one closing around all of its calls."""
    openers = (opening.strip().removesuffix("["),)
    return ToolFormat(openers=openers, opening=opening, between=between, closing=closing, **fields)


def _invocations(section: str, prefix: str = "", **fields: Any) -> ToolFormat:
    """A format of `invoke` and `parameter` elements, whose names have a prefix."""
    parameters = Tags(f'<{prefix}parameter name="', '">', f"</{prefix}parameter>\n")
    head, tail = f'<{prefix}invoke name="NAME">\n', f"</{prefix}invoke>\n"
    fields.setdefault("notation", parameters)
    return _all_within(f"<{section}>\n", f"</{section}>", head=head, tail=tail, **fields)


# A call is a JSON object.

HERMES = _each_within("<tool_call>\n", "\n</tool_call>", names=("hermes", "granite4"))
LLAMA = ToolFormat(
    names=("llama3_json", "llama4_json"),
    openers=("<|python_tag|>",),
    bare="{",
    head='{"name": "NAME", "parameters": ',
    between="; ",
)
GRANITE = ToolFormat(
    names=("granite",),
    openers=("<|tool_call|>", "<tool_call>"),
    bare="[",
    opening="<|tool_call|>[",
    closing="]",
)
PHI = replace(
    GRANITE, names=("phi4_mini_json",), openers=("<|tool_call|>",), closing="]<|/tool_call|>"
)
MINIMAX_M1 = _all_within("<tool_calls>\n", "\n</tool_calls>", "\n", names=("minimax",))
MISTRAL = _all_within(
    "[TOOL_CALLS][", "]", ", ", names=("mistral",), id_marker="[CALL_ID]", other_markers=("[ARGS]",)
)

# A name, and then a JSON object.

MISTRAL_V11 = replace(
    MISTRAL, opening="[TOOL_CALLS]", head="NAME[ARGS]", tail="", between="[TOOL_CALLS]", closing=""
)
KIMI = _all_within(
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    names=("kimi_k2",),
    head="<|tool_call_begin|>functions.NAME<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    stray_head="<|tool_call_begin|>",
    id_marker=":",
    numbered=True,
)
DEEPSEEK_V31 = _all_within(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    names=("deepseek_v31",),
    head="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    names=("deepseek_v3",),
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)

# A name, and then each argument in tags.

QWEN_XML = _each_within(
    "<tool_call>\n",
    "</tool_call>",
    names=("qwen3_xml", "qwen3_coder", "qwen4", "mimo", "step3p5"),
    head="<function=NAME>\n",
    notation=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    tail="</function>\n",
    stray_head="<function=",
)
SEED = _each_within(
    "<seed:tool_call>\n",
    "</seed:tool_call>",
    names=("seed_oss",),
    head="<function=NAME>\n",
    notation=Tags("<parameter=", ">", "</parameter>\n"),
    tail="</function>\n",
)
GLM45 = _each_within(
    "<tool_call>",
    "</tool_call>",
    names=("glm45", "glm47"),
    head="NAME\n",
    notation=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    tail="",
)
GLM47 = replace(
    GLM45,
    names=("glm47", "glm45"),
    head="NAME",
    notation=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    between="</tool_call><tool_call>",
)
MINIMAX_M2 = _invocations("minimax:tool_call", names=("minimax_m2",))
DEEPSEEK_V32, DEEPSEEK_V4 = (
    _invocations(
        f"｜DSML｜{section}",
        "｜DSML｜",
        names=(name,),
        notation=Tags(
            '<｜DSML｜parameter name="',
            '" string="true">',
            "</｜DSML｜parameter>\n",
            before_json='" string="false">',
        ),
        other_markers=("｜DSML｜",),
    )
    for name, section in (("deepseek_v32", "function_calls"), ("deepseek_v4", "tool_calls"))
)

# A name, and then literals.

GEMMA4 = _all_within(
    "<|tool_call>",
    "<tool_call|>",
    "<tool_call|><|tool_call>",
    names=("gemma4",),
    head="call:NAME{",
    notation=Literals(assign=":", comma=",", quote='<|"|>'),
)
LFM2 = _all_within(
    "<|tool_call_start|>[",
    "]<|tool_call_end|>",
    ", ",
    names=("lfm2",),
    head="NAME(",
    notation=Literals(assign="=", comma=", ", keywords=("True", "False", "None")),
    tail=")",
)

# A message to the function.

HARMONY = ToolFormat(
    names=("openai",),
    channels=HARMONY_CHANNELS,
    head="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    tail="",
    between="<|call|><|start|>assistant",
    parallel=False,
)
_ATEM = _invocations("atem:function_calls", "atem:", names=())
MUSE = ToolFormat(
    names=("muse_glimmer",),
    channels=MUSE_CHANNELS,
    message=_ATEM,
    head=" to=NAME<|message|>" + _ATEM.opening + _ATEM.head,
    notation=_ATEM.notation,
    tail=_ATEM.tail + _ATEM.closing,
    between=MUSE_CHANNELS.closing,
)

TOOL_FORMATS = (
    *(HERMES, MINIMAX_M1, MISTRAL, PHI, GRANITE, MISTRAL_V11, KIMI, DEEPSEEK_V3, DEEPSEEK_V31),
    *(QWEN_XML, SEED, GLM45, GLM47, MINIMAX_M2, DEEPSEEK_V32, DEEPSEEK_V4, GEMMA4, LFM2),
    *(MUSE, HARMONY, LLAMA),
)
"""Of two that can read the same text, the one whose text is more particular comes first."""
