"""A stand-in for a transformers config, which answers from a record of earlier starts.

A start asks a config the same few dozen questions each time. Their answers are kept on disk, and
transformers is imported only for a question that the record lacks.
"""

import copy
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any, TypeVar

import torch

from octavo.core.system.disk_cache import CacheEntry
from octavo.models.config.derived import is_stock

T = TypeVar("T")

Answers = dict[str, Any]
"""Encoded values, by question."""

_Path = tuple[str, ...]
_ABSENT = object()
_LAYER_TYPE = "per_layer_config:"
_SEQUENCES: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "dict": dict}


class Record:
    """The answers of one config and its parts. `load` makes the config itself."""

    def __init__(self, entry: CacheEntry[Answers], load: Callable[[], Any]) -> None:
        self._entry: CacheEntry[Answers] | None = entry
        self._load = load
        self._parts: dict[_Path, RecordedConfig] = {}
        self.answers = entry.read() or {}

    @cached_property
    def config(self) -> Any:
        return self._load()

    def part(self, path: _Path) -> "RecordedConfig":
        """The stand-in for the config that these attributes lead to."""
        return self._parts.setdefault(path, RecordedConfig(self, path))

    def answer(self, path: _Path, question: str, ask: Callable[[Any], Any]) -> Any:
        key = ".".join([*path, question])
        if key not in self.answers:
            part = reduce(_follow, path, self.config)
            value = ask(part)
            if self._entry is None:
                return value
            try:
                self.answers[key] = _encoded(value, part, path)
            except TypeError:  # Such as a method.
                return value
            # Another process may be asking other questions.
            self._entry.write((self._entry.read() or {}) | self.answers)
        return self._decoded(self.answers[key])

    def abandon(self) -> None:
        """Answer from the config from now on, since it no longer matches its file."""
        self._entry, self.answers = None, {}
        for part in self._parts.values():
            vars(part).clear()

    def _decoded(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        tag, *items = encoded
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(self._decoded, items))
        if tag == "config":
            return self.part(tuple(items))
        if tag == "absent":
            return _ABSENT
        return float.fromhex(*items) if tag == "float" else getattr(torch, *items)


class RecordedConfig:
    """A config, or a part of one such as its `text_config`, with the original's attributes."""

    __slots__ = "__dict__", "_path", "_record"
    _record: Record
    _path: _Path

    def __init__(self, record: Record, path: _Path) -> None:
        object.__setattr__(self, "_record", record)
        object.__setattr__(self, "_path", path)

    def __getattr__(self, name: str) -> Any:
        value = self._record.answer(self._path, name, lambda part: getattr(part, name, _ABSENT))
        if value is _ABSENT:
            raise AttributeError(f"the config has no attribute {name!r}", name=name, obj=self)
        vars(self)[name] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._record.abandon()
        setattr(original(self), name, value)

    def __copy__(self) -> Any:
        return copy.copy(original(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(original(self), memo)

    def get_text_config(self, **options: Any) -> Any:
        return derive(
            self, f"get_text_config({options})", lambda part: part.get_text_config(**options)
        )


def original(config: Any) -> Any:
    """The transformers config itself, for code that needs more of it than its attributes."""
    if isinstance(config, RecordedConfig):
        return reduce(_follow, config._path, config._record.config)
    return config


def derive(config: Any, question: str, ask: Callable[[Any], T]) -> T:
    """`ask(original(config))`, from the record if it can be. `question` must identify `ask`."""
    if isinstance(config, RecordedConfig):
        return config._record.answer(config._path, question, ask)
    return ask(config)


def of_layer_type(config: Any, layer_type: str) -> Any:
    """A config as its layers of one type see it, with their own settings in place of the usual."""
    if isinstance(config, RecordedConfig):
        return config._record.part((*config._path, _LAYER_TYPE + layer_type))
    return config.per_layer_config[layer_type]


def _follow(config: Any, step: str) -> Any:
    if step.startswith(_LAYER_TYPE):
        return of_layer_type(config, step.removeprefix(_LAYER_TYPE))
    return getattr(config, step)


def _encoded(value: Any, part: Any, path: _Path) -> Any:
    """A value as JSON that keeps its exact type. `part` is the config that gave it, at `path`."""
    kind = type(value)
    if value is None or kind in (bool, str) or (kind is int and value.bit_length() < 64):
        return value
    if kind in (list, tuple, dict):
        items = value.items() if kind is dict else value
        return [kind.__name__, *(_encoded(item, part, path) for item in items)]
    if kind is float:
        return ["float", value.hex()]
    if kind is torch.dtype:
        return ["dtype", str(value).removeprefix("torch.")]
    if value is _ABSENT:
        return ["absent"]
    if value is part:
        return ["config", *path]
    for name, each in vars(part).items():
        if each is value and is_stock(value) and hasattr(value, "get_text_config"):
            return ["config", *path, name]
    raise TypeError(kind)
