"""How each family of models sets its reasoning apart, and where a prompt leaves a reply."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

ReasoningParserName = Literal[
    "none",
    "deepseek_r1",
    "deepseek_v3",
    "deepseek_v4",
    "gemma4",
    "glm45",
    "glm47",
    "kimi_k2",
    "mimo",
    "minimax_m2",
    "mistral",
    "muse_glimmer",
    "nemotron_v3",
    "openai_gptoss",
    "qwen3",
    "qwen4",
    "seed_oss",
    "step3p5",
]

_MARKER = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def markers_in(*texts: str) -> frozenset[str]:
    """The parts of a format's fixed texts that may be tokens of their own."""
    return frozenset(marker for text in texts for marker in _MARKER.findall(text))


class Place(Enum):
    """Where in a reply some text stands."""

    START = auto()
    """Reasoning may still begin."""
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class ThinkTags:
    """The markers that a model writes before and after its reasoning."""

    opening: str
    closing: str
    inside: str = "\n"
    """The space at each end of the reasoning."""
    after: str = "\n\n"

    @property
    def markers(self) -> frozenset[str]:
        return markers_in(self.opening, self.closing)

    def around(self, reasoning: str) -> str:
        """The start of a reply with this reasoning."""
        text = f"{reasoning}{self.inside}" if reasoning or self.after else ""
        return f"{self.opening}{self.inside}{text}{self.closing}{self.after}"

    def place_after(self, prompt: str, begun: str = "") -> Place:
        """Where a prompt leaves the reply. `begun` is the start of it that the client wrote."""
        ending = prompt.rstrip()
        if ending.endswith(self.opening) or self.opening in begun.rpartition(self.closing)[2]:
            return Place.REASONING
        # A closing tag is how templates turn reasoning off.
        return Place.ANSWER if begun.strip() or ending.endswith(self.closing) else Place.START


@dataclass(frozen=True, kw_only=True)
class Channels:
    """The framing of a reply that is a row of messages, each `start header body text end`.

    A message's header says whether it is reasoning, the answer, or a call. The prompt ends with
    the first `start`.
    """

    start: str = "<|start|>assistant"
    body: str = "<|message|>"
    end: str
    stops: tuple[str, ...]
    """The tokens that end the last message, and the reply."""
    reasoning: str
    """The header of reasoning."""
    preamble: str
    """The header of words to the user before a call."""
    answer: str
    header_markers: tuple[str, ...] = ()
    effort_variable: str
    """The chat template's variable for how long to reason."""
    efforts: tuple[str, ...]
    """Its values, from the least."""

    @property
    def markers(self) -> frozenset[str]:
        return markers_in(*self.ends, self.body, *self.header_markers)

    @property
    def ends(self) -> tuple[str, ...]:
        """All that ends a message's text."""
        return self.end, *self.stops, self.start

    @property
    def opening(self) -> str:
        return self.reasoning + self.body

    @property
    def closing(self) -> str:
        return self.end + self.start

    def around(self, reasoning: str) -> str:
        """The start of a reply with this reasoning."""
        return self.opening + reasoning + self.closing

    def is_reasoning(self, header: str) -> bool:
        recipient = recipient_in(header)
        return recipient == recipient_in(self.reasoning) and self.reasoning.strip() in header

    def place_after(self, prompt: str, begun: str = "") -> Place:
        """Where a prompt leaves the reply. `begun` is the start of it that the client wrote."""
        header, body, text = prompt.rpartition(self.start)[2].partition(self.body)
        if not body or any(end in text for end in self.ends):
            return Place.START
        return Place.REASONING if self.is_reasoning(header) else Place.ANSWER


def recipient_in(header: str) -> str:
    """To whom a message's header addresses it, if it says."""
    return match[1] if (match := _RECIPIENT.search(header)) else ""


ReasoningFormat = ThinkTags | Channels

THINK = ThinkTags("<think>", "</think>")
MISTRAL_THINK = ThinkTags("[THINK]", "[/THINK]", inside="", after="")
GEMMA_THOUGHT = ThinkTags("<|channel>thought", "<channel|>", after="")
SEED_THINK = ThinkTags("<seed:think>", "</seed:think>", inside="", after="")
HARMONY_CHANNELS = Channels(
    end="<|end|>",
    stops=("<|call|>", "<|return|>"),
    reasoning="<|channel|>analysis",
    preamble="<|channel|>commentary",
    answer="<|channel|>final",
    header_markers=("<|channel|>", "<|constrain|>"),
    effort_variable="reasoning_effort",
    efforts=("low", "medium", "high"),
)
MUSE_CHANNELS = Channels(
    end="<|eom|>",
    stops=("<|eot|>",),
    reasoning=" to=self",
    preamble=" to=commentary",
    answer=" to=user",
    effort_variable="reasoning_strength",
    efforts=("low", "medium", "high", "xhigh"),
)

THINK_TAGS = THINK, MISTRAL_THINK, GEMMA_THOUGHT, SEED_THINK
CHANNELS = HARMONY_CHANNELS, MUSE_CHANNELS

_NOT_THINK: dict[ReasoningParserName, ReasoningFormat | None] = {
    "none": None,
    "gemma4": GEMMA_THOUGHT,
    "mistral": MISTRAL_THINK,
    "muse_glimmer": MUSE_CHANNELS,
    "openai_gptoss": HARMONY_CHANNELS,
    "seed_oss": SEED_THINK,
}


def named_reasoning(name: ReasoningParserName) -> ReasoningFormat | None:
    return _NOT_THINK.get(name, THINK)
