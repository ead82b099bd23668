"""Reading flags in all the ways that vLLM lets them be written."""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from octavo.core.arguments.shapes import Shape, flag_of
from octavo.core.arguments.words import value_of
from octavo.core.validation import InvalidValue

_TRUTH = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


@dataclass
class Line:
    """Some words, sorted into flags and the rest."""

    settings: dict[str, Any] = field(default_factory=dict)
    """By each flag's full name: a boolean, a text, a list of texts, or a dictionary."""
    rest: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Spellings:
    """The flags of one command."""

    shapes: Mapping[str, Shape]
    short: Mapping[str, str]

    def read(self, argv: Sequence[str]) -> Line:
        """Sort the words. A flag that the command lacks is kept, as a switch."""
        line, words, dotted = Line(), deque(argv), []
        while words and words[0] != "--":
            word = re.sub(r"^-O(?=\d$)", "-O=", words.popleft())
            if not self._is_flag(word):
                line.rest.append(word)
                continue
            head, equals, text = word.partition("=")
            flag, _, path = head.partition(".")
            name, negated = self._name(flag)
            shape, given = self.shapes.get(name), [text] if equals else []
            if shape is None or name == "help":
                line.settings[name] = True
            elif shape == "switch" and not path:
                line.settings[name] = _truth(head, given, words) != negated
            elif shape == "list" and not path:
                while not equals and words and not self._is_flag(words[0]):
                    given.append(words.popleft())
                line.settings.setdefault(name, []).extend(given)
            else:
                if not equals and (not words or self._is_flag(words[0])):
                    raise InvalidValue(f"{head} needs a value", name)
                text = text if equals else words.popleft()
                if path:
                    dotted.append((name, path, text))
                else:
                    line.settings[name] = _object(name, text) if shape == "object" else text
        for name, path, text in dotted:
            self._set_key(line.settings, name, path, text)
        line.rest += words
        return line

    @cached_property
    def _forms(self) -> dict[str, tuple[str, bool]]:
        negations = {f"no_{name}": (name, True) for name, s in self.shapes.items() if s == "switch"}
        return negations | {name: (name, False) for name in self.shapes}

    def _is_flag(self, word: str) -> bool:
        return word.startswith("--") or re.split(r"[=.\d]", word)[0] in self.short

    def _name(self, flag: str) -> tuple[str, bool]:
        """The full name of a flag, and whether this is its `--no-` form."""
        if flag in self.short:
            return self.short[flag], False
        forms, typed = self._forms, flag.lstrip("-").replace("-", "_")
        fitting = [typed] if typed in forms else [each for each in forms if each.startswith(typed)]
        if len(fitting) > 1:
            some = ", ".join(map(flag_of, sorted(fitting)[:6])) + ", ..." * (len(fitting) > 6)
            raise InvalidValue(f"{flag} may mean {some}; write it out", typed)
        return forms[fitting[0]] if fitting else (typed, False)

    def _set_key(self, settings: dict[str, Any], name: str, path: str, text: str) -> None:
        """Apply `--name.a.b text`. A + after the last key adds items to a list."""
        if self.shapes[name] != "object":
            raise InvalidValue(f"{flag_of(name)} has no keys; write it without .{path}", name)
        *parents, key = name, *path.removesuffix("+").split(".")
        for parent in parents:
            if not isinstance(settings.get(parent), dict):
                settings[parent] = {}
            settings = settings[parent]
        if path.endswith("+"):
            earlier = settings.get(key)
            settings[key] = (earlier if isinstance(earlier, list) else []) + text.split(",")
        else:
            settings[key] = value_of(text)


def _truth(flag: str, given: list[str], words: deque[str]) -> bool:
    """A switch's value. Templates that give every flag one write `--flag=true` or `--flag true`."""
    if not given and words and words[0].lower() in ("true", "false"):
        given = [words.popleft()]
    if given and given[0].lower() not in _TRUTH:
        raise InvalidValue(f"{flag} is a switch; give it true, false or no value")
    return _TRUTH[given[0].lower()] if given else True


def _object(name: str, text: str) -> Any:
    """JSON, or pairs such as `image=2,video=0`. A single word is left for the flag to judge."""
    if re.fullmatch(r"\w+=[^,=]+(,\w+=[^,=]+)*", text):
        return {key: value_of(value) for key, value in re.findall(r"(\w+)=([^,]+)", text)}
    if not text.lstrip().startswith("{"):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        cure = "put it in single quotes, and its keys in double ones"
        raise InvalidValue(f"{flag_of(name)} is not valid JSON ({error}); {cure}", name) from None
