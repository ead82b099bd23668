"""The ways in which models write a call's arguments, where that is not as one JSON object."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PLAIN_KEY = re.compile(r"[\w.$@-]+")


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Tags:
    """Arguments in tags, each `before_key KEY before_text VALUE end`.

    A string is bare text, with nothing escaped, and any other value is JSON.
    """

    before_key: str
    before_text: str
    end: str
    before_json: str = ""
    """In place of `before_text`, if the notation tells strings from other values."""

    @property
    def texts(self) -> tuple[str, ...]:
        return self.before_key, self.before_text, self.before_json, self.end

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(self.before_key + key + self.value(each) for key, each in arguments.items())

    def value(self, value: Any) -> str:
        """All that follows a key."""
        if isinstance(value, str):
            return self.before_text + value + self.end
        return (self.before_json or self.before_text) + json_text(value) + self.end


@dataclass(frozen=True, kw_only=True)
class Literals:
    """Arguments as in a programming language, each `KEY assign VALUE`, with commas between."""

    assign: str
    comma: str
    quote: str = ""
    """The marker around a string, in which nothing is escaped. With one, the keys of nested objects
    are bare too, and all keys are sorted. Without, strings and nested values are as in JSON."""
    keywords: tuple[str, str, str] = "true", "false", "null"

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.quote,)

    def write(self, arguments: Mapping[str, Any]) -> str:
        pairs = (self.key(key) + self.value(arguments[key]) for key in self.ordered(arguments))
        return self.comma.join(pairs)

    def ordered(self, keys: Mapping[str, Any]) -> list[str]:
        return sorted(keys, key=str.lower) if self.quote else list(keys)

    def key(self, key: str) -> str:
        return (key if PLAIN_KEY.fullmatch(key) else self.value(key)) + self.assign

    def value(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return self.keywords[(True, False, None).index(value)]
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        if self.quote and isinstance(value, list | tuple):
            return f"[{self.comma.join(map(self.value, value))}]"
        return json_text(value)


Notation = Tags | Literals
