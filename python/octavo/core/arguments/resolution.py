"""Applying the table: from arguments as vLLM takes them to Octavo's own options."""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from octavo.core.arguments.engine import ENGINE
from octavo.core.arguments.environment import ENVIRONMENT, READ_ELSEWHERE
from octavo.core.arguments.former import FORMER
from octavo.core.arguments.rows import Row, Table, is_empty, joined
from octavo.core.arguments.server import SERVER, WITHOUT_SERVER
from octavo.core.arguments.values import VALUES
from octavo.core.arguments.words import value_of
from octavo.core.validation import InvalidValue, did_you_mean

OFFLINE: Table = joined([ENGINE, FORMER, WITHOUT_SERVER])
"""The rows for `LLM`, `EngineArgs`, and the commands that load a model but serve nothing."""
SERVING: Table = joined([ENGINE, FORMER, SERVER])

_logger = logging.getLogger("octavo")


@dataclass
class Resolution:
    """Arguments being sorted into options that are set, arguments with no effect, and refusals."""

    known: Collection[str]
    """The options that there are. They win over the table."""
    table: Table
    spell: Callable[[str], str] = str
    """How a message writes the name of an argument."""
    options: dict[str, Any] = field(default_factory=dict)
    idle: list[str] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)

    def add(self, arguments: Mapping[str, Any]) -> None:
        """Take in one source of arguments. What an earlier source has set stays as it is."""
        options: dict[str, Any] = {}
        for name, value in arguments.items():
            if value is not None:
                self._add(name, value, options)
        self.options = options | self.options

    def finish(self) -> dict[str, Any]:
        """Add the environment, and return the options. Raises with every refusal at once."""
        self._add_environment()
        if self.refusals:
            raise InvalidValue("\n".join(self.refusals.values()), next(iter(self.refusals)))
        if self.idle:
            _logger.warning("These change nothing in Octavo: %s", ", ".join(self.idle))
        return self.options

    def _add(self, name: str, value: Any, options: dict[str, Any]) -> None:
        label = self.spell(name)
        if name in self.known:
            if name not in VALUES or not self._apply(name, label, VALUES[name], value, options):
                self._set(name, value, name, options)
        elif name not in self.table:
            close = did_you_mean(label, map(self.spell, [*self.known, *self.table]))
            cure = close or "docs/reference/options.md lists them all"
            self.refusals[name] = f"Octavo has no option {label}; {cure}"
        elif is_empty(value):
            self.idle.append(label)
        elif isinstance(value, dict) and any(each.startswith(f"{name}.") for each in self.table):
            for key, item in value.items():  # A key with no row of its own has the whole's.
                part = f"{name}.{key}"
                row = self.table.get(part, self.table[name])
                if not is_empty(item):
                    self._apply(part, f"{label}.{key}", row, item, options)
        else:
            self._apply(name, label, self.table[name], value, options)

    def _apply(self, name: str, label: str, row: Row, value: Any, options: dict[str, Any]) -> bool:
        """Do as the first case that fits says, and return whether there was one."""
        for case in row.cases:
            if not case.matches(value):
                continue
            if case.kind == "accepted":
                self.idle.append(f"{label}={value}" if name in self.known else label)
            elif case.kind == "refused":
                shown = f"{label}={value}" if case.values else label
                self.refusals[name] = f"{shown} is not supported. {case.note}"
            elif case.option.partition(".")[0] not in self.known:
                continue
            else:
                try:
                    setting = case.setting(value)
                except (ValueError, TypeError, OverflowError):
                    self.refusals[name] = f"{label} must be a number, not {value!r}"
                else:
                    self._set(case.option, setting, name, options)
            return True
        return False

    def _set(self, option: str, value: Any, source: str, options: dict[str, Any]) -> None:
        name, _, key = option.partition(".")
        old, new = options.get(name), {key: value} if key else value
        if isinstance(old, dict) and isinstance(new, dict):
            old, new = new | old, old | new  # These are equal unless a key has two values.
        if old is not None and old != new:
            self.refusals[source] = (
                f"{self.spell(source)} and another argument give {self.spell(name)} different "
                f"values; keep one"
            )
        options[name] = new

    def _add_environment(self) -> None:
        unused = set() if self.options.get("enable_lora") else {"enable_lora_routes"}
        if str(self.options.get("device")).startswith("cuda"):
            unused.add("kv_cache_memory_bytes")
        self.known = set(self.known) - unused
        options: dict[str, Any] = {}
        for name, text in sorted(os.environ.items()):
            row = ENVIRONMENT.get(name)
            if not text or name == READ_ELSEWHERE:
                continue
            used = row and self._apply(name, name, row, value_of(text), options)
            if not used and name.startswith("VLLM_"):
                self.idle.append(name)
        self.options = options | self.options
