"""Turns a model's reasoning off or on, as `reasoning_effort` asks."""

from typing import Any, NamedTuple

from octavo.frontend.inputs.templates.dialect import Json
from octavo.frontend.inputs.templates.probes import USER, Prober
from octavo.frontend.parsers.reasoning import (
    CHANNELS,
    THINK_TAGS,
    Channels,
    ReasoningFormat,
    ThinkTags,
)


class _Switch(NamedTuple):
    variable: str
    off: Any
    on: Any


_SWITCHES = (
    _Switch("enable_thinking", False, True),
    _Switch("thinking", False, True),
    _Switch("reasoning", False, True),
    _Switch("thinking_mode", "disabled", "enabled"),
    _Switch("thinking_budget", 0, -1),
    _Switch("reasoning_effort", "none", "high"),
    _Switch("reasoning_effort", "no_think", "high"),
)
THINKING_VARIABLES = frozenset(switch.variable for switch in _SWITCHES)
_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


class Thinking:
    """How one template controls reasoning. `format` is that which it shows or removes, if any."""

    def __init__(self, prober: Prober) -> None:
        self._switch = next((each for each in _SWITCHES if _works(each, prober)), None)
        self.format: ReasoningFormat | None = None
        off = prober.render([USER], **self.variables({"reasoning_effort": "none"}))
        shown = prober.with_reasoning() + off
        channels = (each for each in CHANNELS if each.start in off and each.end in shown)
        tags = (each for each in THINK_TAGS if each.opening in shown or _removes(each, prober))
        self.format = next(channels, None) or next(tags, None)
        self.closes_answers = isinstance(self.format, ThinkTags) and _closes(self.format, prober)
        """Whether the template puts empty reasoning before an earlier answer, whatever it holds."""

    def variables(self, given: Json) -> Json:
        """The given variables, and the template's own switch if they do not set it."""
        effort, switch = given.get("reasoning_effort"), self._switch
        if isinstance(self.format, Channels) and effort in _EFFORTS:
            level = min(self.format.efforts, key=lambda each: abs(_rank(each) - _rank(effort)))
            return {self.format.effort_variable: level} | given | {"reasoning_effort": level}
        if effort is None or switch is None:
            return given
        if effort != "none":
            return {switch.variable: switch.on} | given
        # Templates that have a switch and levels too may know no level of this name.
        others = {name: value for name, value in given.items() if name != "reasoning_effort"}
        return {switch.variable: switch.off} | others

    def ended(self, prompt: str, tags: ReasoningFormat) -> str:
        """The prompt with its reasoning closed, so that the model answers at once."""
        if isinstance(tags, Channels):
            return prompt + tags.around("")
        ending = prompt.rstrip()
        if ending.endswith(tags.opening):
            return ending.removesuffix(tags.opening) + tags.around("")
        return prompt if self._switch or ending.endswith(tags.closing) else prompt + tags.around("")


def _rank(effort: str) -> int:
    return _EFFORTS.index(effort)


def _works(switch: _Switch, prober: Prober) -> bool:
    off, on = (prober.render([USER], **{switch.variable: value}) for value in switch[1:])
    return bool(off and on) and off != on


def _history(tags: ThinkTags, prober: Prober) -> str:
    """What a prompt keeps of an earlier answer that has its reasoning in its content."""
    answer = {"role": "assistant", "content": tags.around("probe_reasoning") + "probe_answer"}
    prompt = prober.render([USER, answer, USER, answer | {"content": "Hm."}, USER])
    before, found, _ = prompt.partition("probe_answer")
    return before.rpartition(USER["content"])[2] + found


def _closes(tags: ThinkTags, prober: Prober) -> bool:
    called = prober.with_call(tags.around("Hm.")).partition("probe_called")[0]
    return any(text.count(tags.closing) > 1 for text in (_history(tags, prober), called))


def _removes(tags: ThinkTags, prober: Prober) -> bool:
    history = _history(tags, prober)
    return "probe_answer" in history and "probe_reasoning" not in history
