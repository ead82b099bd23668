"""The parts of a reply, as a parser collects them."""

from dataclasses import dataclass, field


@dataclass
class CallPart:
    """A piece of a tool call. Joined, the `arguments` of one `index` are that call's JSON."""

    index: int
    name: str | None = None
    """The function's name, which only a call's first part has."""
    arguments: str = ""


@dataclass
class Parts:
    """The reasoning, content and pieces of tool calls that some text added to a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class Prose:
    """Text that holds back its trailing space, in case nothing but a marker follows."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._space: list[str] = []
        self._begun = False

    def add(self, text: str) -> None:
        if solid := text.rstrip():
            self._ready += *self._space, solid
            self._space.clear()
            self._begun = True
        self._space.append(text[len(solid) :])

    def drop_space(self) -> None:
        self._space.clear()

    def new_line(self) -> None:
        """Part what comes next from any text before it."""
        self._space = ["\n"] if self._begun else []

    def drain(self, with_space: bool = False) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready + self._space if with_space else ready)


class Collector:
    """What has been read of a reply, and not yet handed on."""

    def __init__(self) -> None:
        self.reasoning, self.content = Prose(), Prose()
        self.calls = 0
        self._new_calls: list[tuple[int, str | None, list[str]]] = []

    def begin_call(self, name: str) -> None:
        self.content.drop_space()
        self._new_calls.append((self.calls, name, []))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if text and not self._new_calls:
            self._new_calls.append((self.calls - 1, None, []))
        if text:
            self._new_calls[-1][2].append(text)

    def drain(self, last: bool) -> Parts:
        new, self._new_calls = self._new_calls, []
        calls = [CallPart(index, name, "".join(arguments)) for index, name, arguments in new]
        return Parts(self.reasoning.drain(), self.content.drain(last and not self.calls), calls)
