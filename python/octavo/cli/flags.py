"""Parsing command-line flags into dataclasses. tyro gets them once they are in their plain form."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cache, cached_property
from types import NoneType
from typing import Any, TypeVar, get_args, get_type_hints

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from octavo.cli.config_file import flags_from
from octavo.cli.spellings import Line, Spellings
from octavo.core.arguments.resolution import OFFLINE, SERVING, Resolution
from octavo.core.arguments.rows import Table
from octavo.core.arguments.shapes import SHORT_FLAGS, flag_of, members, shape_of_hint, shape_of_row
from octavo.core.arguments.values import VALUES
from octavo.core.arguments.words import count_of, value_of
from octavo.core.validation import InvalidValue

T = TypeVar("T")

MODEL_IN_A_LIST = (
    "a flag with several values may have taken the model for one of them; "
    "name the model first, as in: octavo serve MODEL --api-key KEY"
)
_POSITIONAL = get_args(tyro.conf.Positional[str])[1]

_registry = ConstructorRegistry()


@_registry.primitive_rule
def _json_object(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    if info.type != dict[str, Any] | None:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: json.loads(words[0]),
        is_instance=lambda value: isinstance(value, dict | None),
        str_from_instance=lambda value: [json.dumps(value)],
    )


@_registry.primitive_rule
def _count(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    if members(info.type) - {NoneType} != {int}:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: count_of(words[0]),
        is_instance=lambda value: isinstance(value, int | None),
        str_from_instance=lambda value: [str(value)],
    )


@_registry.primitive_rule
def _texts(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    """The rule for a list flag, whose values `_word` has joined into one JSON word."""
    if tuple not in members(info.type):
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="STR [STR ...]",
        instance_from_str=lambda words: tuple(json.loads(words[0])),
        is_instance=lambda value: isinstance(value, tuple | None),
        str_from_instance=lambda value: [" ".join(value) if value else "none"],
    )


def parse(schema: type[T], argv: Sequence[str]) -> T:
    """Fill in a dataclass. Nested groups give flat flags, as vLLM's are."""
    command, depth = _subcommand(schema, argv)
    conf = tyro.conf
    return tyro.cli(
        schema,
        prog="octavo",
        description="Run and serve large language models.",
        args=[*argv[:depth], *plain_words(command, argv[depth:])],
        config=(conf.OmitArgPrefixes, conf.OmitSubcommandPrefixes, conf.DisallowNone),
        registry=_registry,
    )


def plain_words(command: Any, argv: Sequence[str]) -> list[str]:
    """A command's words with only its own flags, each once, the config file's among them."""
    flags = _flags_of(command)
    spellings = flags.spellings
    line = spellings.read(argv)
    if line.settings.get("help"):
        return ["--help"]
    sources = [line.settings]
    if "config" in flags.own and (path := line.settings.get("config")):
        saved = spellings.read(flags_from(path)).settings
        if "config" in saved:
            raise InvalidValue(f"{path} cannot name another config; merge the two files")
        overridden = {*line.settings, *(["model"] if line.rest else [])}
        sources.append({name: saved[name] for name in saved if name not in overridden})
    settings = flags.resolved(sources, line) if flags.table else line.settings
    return [*(_word(name, value) for name, value in settings.items()), *line.rest]


@dataclass(frozen=True)
class _Flags:
    """A command's own flags, each with its annotation, and those of vLLM that it answers."""

    own: dict[str, Any]

    @property
    def table(self) -> Table:
        if "max_model_len" not in self.own:  # It starts no engine.
            return {}
        return SERVING if "host" in self.own else OFFLINE

    @cached_property
    def spellings(self) -> Spellings:
        shapes = {name: shape_of_row(row) for name, row in self.table.items()}
        shapes |= {name: shape_of_hint(hint) for name, hint in self.own.items()}
        short = {flag: name for flag, name in SHORT_FLAGS.items() if name in shapes}
        for name, hint in self.own.items():
            for note in getattr(hint, "__metadata__", ()):
                short |= dict.fromkeys(getattr(note, "aliases", None) or (), name)
        return Spellings(shapes | {"help": "switch"}, short | {"-h": "help"})

    def resolved(self, sources: list[dict[str, Any]], line: Line) -> dict[str, Any]:
        if not (line.rest or any("model" in each for each in sources)):
            others = (value for name, value in line.settings.items() if name not in self.own)
            if any(isinstance(value, list) and len(value) > 1 for value in others):
                raise InvalidValue(MODEL_IN_A_LIST)
        resolution = Resolution(self.own, self.table, flag_of)
        for source in sources:
            resolution.add({name: self._value(name, given) for name, given in source.items()})
        return resolution.finish()

    def _value(self, name: str, given: Any) -> Any:
        """A value as the table compares it. What only tyro reads stays as it was typed."""
        if not isinstance(given, str):
            return given
        if given == "None" and (name not in self.own or NoneType in members(self.own[name])):
            return None
        return given if name in self.own and name not in VALUES else value_of(given)


@cache
def _flags_of(command: Any) -> _Flags:
    return _Flags(dict(_hints(command)))


def _subcommand(schema: Any, argv: Sequence[str]) -> tuple[Any, int]:
    """The dataclass that the first words name, and how many words that takes."""
    first = argv[0].replace("-", "").replace("_", "") if argv else None
    for hint in get_type_hints(schema).values():
        for choice in filter(is_dataclass, get_args(hint)):
            if getattr(choice, "__name__", "").lower() == first:
                command, depth = _subcommand(choice, argv[1:])
                return command, depth + 1
    return schema, 0


def _hints(schema: Any) -> Iterator[tuple[str, Any]]:
    """The name and annotation of each flag of a dataclass and its groups."""
    for name, hint in get_type_hints(schema, include_extras=True).items():
        if is_dataclass(hint):
            yield from _hints(hint)
        elif _POSITIONAL not in getattr(hint, "__metadata__", ()):
            yield name, hint


def _word(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    return f"{flag_of(name)}={value if isinstance(value, str) else json.dumps(value)}"
