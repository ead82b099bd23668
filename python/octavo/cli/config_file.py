"""`--config FILE.yaml`: a file of flags."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from octavo.core.validation import InvalidValue


def flags_from(path: str, argv: Sequence[str]) -> list[str]:
    """The file's settings as flags, less those that the command line has."""
    try:
        settings = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InvalidValue(f"cannot read --config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise InvalidValue(f"{path} must hold flags and their values, such as `port: 8000`")
    if empty := [key for key, value in settings.items() if value is None]:
        raise InvalidValue(f"{empty[0]} has no value in {path}; give it one, or remove it")
    given = {_name(word).removeprefix("no-") for word in argv if word.startswith("--")}
    return [
        word
        for key, value in settings.items()
        if _name(str(key)).removeprefix("no-") not in given
        for word in _words(_name(str(key)), value)
    ]


def _name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].replace("_", "-")


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}".replace("--no-no-", "--")]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"]
