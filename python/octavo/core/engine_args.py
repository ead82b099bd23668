"""An engine's options as one flat object, which scripts build, change and fill from argparse."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import field, fields, make_dataclass
from typing import Any, get_type_hints

from octavo.core.arguments.engine import ENGINE
from octavo.core.arguments.shapes import SHORT_FLAGS, flag_of, members, shape_of_hint, shape_of_row
from octavo.core.arguments.words import value_of
from octavo.core.options import DEFAULT_MODEL, EngineOptions

_GROUPS = get_type_hints(EngineOptions).values()
_OPTIONS = {option.name: option for group in _GROUPS for option in fields(group)}
_HINTS = {name: hint for group in _GROUPS for name, hint in get_type_hints(group).items()}

_Fields: Any = make_dataclass(
    "_Fields",
    [(name, _HINTS[name], field(default=option.default)) for name, option in _OPTIONS.items()],
    init=False,
)


class EngineArgs(_Fields):  # type: ignore[misc]
    """A dataclass with a field for each option. It takes the same keywords as `LLM`."""

    def __init__(self, model: str = DEFAULT_MODEL, **options: Any) -> None:
        self.__dict__.update(EngineOptions.from_keywords(model=model, **options).keywords())

    def create_engine_config(self) -> EngineOptions:
        """The options, checked again, since the fields may have been assigned to."""
        return EngineOptions.from_keywords(**vars(self))

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """Give a script's parser a flag for each option, and for vLLM's other engine arguments."""
        for name, row in ENGINE.items():
            if name not in _OPTIONS and "." not in name:
                _add(parser, name, shape_of_row(row), value_of, default=SUPPRESS, help=SUPPRESS)
        for name, option in _OPTIONS.items():
            is_text = str in members(_HINTS[name]) or tuple in members(_HINTS[name])
            read, text = str if is_text else value_of, option.metadata["help"].replace("%", "%%")
            _add(parser, name, shape_of_hint(_HINTS[name]), read, default=option.default, help=text)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> "EngineArgs":
        """The options among the parsed flags. The script's own flags are left alone."""
        return cls(**{name: v for name, v in vars(args).items() if name in _OPTIONS | ENGINE})


AsyncEngineArgs = EngineArgs


def _add(parser: ArgumentParser, name: str, shape: str, read: Any, **settings: Any) -> None:
    if shape == "switch":
        settings["action"] = BooleanOptionalAction
    else:
        settings |= {"type": read, "nargs": "+" if shape == "list" else None}
    short = [flag for flag, full in SHORT_FLAGS.items() if full == name and name in _OPTIONS]
    parser.add_argument(flag_of(name), *short, **settings)
