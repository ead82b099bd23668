"""Turns a model's reasoning off or on, as `reasoning_effort` asks."""

from typing import Any, NamedTuple

from octavo.frontend.inputs.templates.dialect import Json
from octavo.frontend.inputs.templates.probes import USER, Prober
from octavo.frontend.parsers.formats import THINK_TAGS, ThinkTags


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


class Thinking:
    """How one template controls reasoning. `tags` are those that it shows or removes, if any."""

    def __init__(self, prober: Prober) -> None:
        self._switch = next((each for each in _SWITCHES if _works(each, prober)), None)
        off = prober.render([USER], **self.variables({"reasoning_effort": "none"}))
        shown = prober.render([USER]) + off
        known = (
            each for each in THINK_TAGS.values() if each.opening in shown or _removes(each, prober)
        )
        self.tags = next(known, None)

    def variables(self, given: Json) -> Json:
        """The given variables, and the template's own switch if they do not set it."""
        effort, switch = given.get("reasoning_effort"), self._switch
        if effort is None or switch is None:
            return given
        if effort != "none":
            return {switch.variable: switch.on} | given
        # Templates that have a switch and levels too may know no level of this name.
        others = {name: value for name, value in given.items() if name != "reasoning_effort"}
        return {switch.variable: switch.off} | others

    def ended(self, prompt: str, tags: ThinkTags) -> str:
        """The prompt with its reasoning closed, so that the model answers at once."""
        ending = prompt.rstrip()
        if ending.endswith(tags.opening):
            return ending.removesuffix(tags.opening) + tags.around("")
        return prompt if self._switch or ending.endswith(tags.closing) else prompt + tags.around("")


def _works(switch: _Switch, prober: Prober) -> bool:
    off, on = (prober.render([USER], **{switch.variable: value}) for value in switch[1:])
    return bool(off and on) and off != on


def _removes(tags: ThinkTags, prober: Prober) -> bool:
    answer = {"role": "assistant", "content": tags.around("probe_reasoning") + "probe_answer"}
    history = prober.render([USER, answer, USER])
    return "probe_answer" in history and "probe_reasoning" not in history
