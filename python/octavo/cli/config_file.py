"""`--config FILE.yaml`: a file of flags."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from octavo.core.system.files import reading
from octavo.core.validation import InvalidValue


def flags_from(path: str) -> list[str]:
    """The file's settings as flags."""
    with reading(path):
        raw = Path(path).expanduser().read_bytes()
    try:
        settings = yaml.safe_load(raw) or {}
        # YAML would make 0123 an octal number and 1.10 a shorter one. Each flag reads its own text.
        texts = yaml.load(raw, yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise InvalidValue(f"{path} is not UTF-8 text ({error.reason}); save it as that") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InvalidValue(f"{path}{line} is not valid YAML: {error.problem}") from None
    if not isinstance(settings, dict):
        raise InvalidValue(f"{path} must hold flags and their values, such as `port: 8000`")
    # A null asks for the default. No value at all is a template that was not filled in.
    for key in (key for key, value in settings.items() if value is None):
        if not texts.get(key) or "api-key".startswith(_name(str(key))):
            raise InvalidValue(f"{key} has no value in {path}; give it one, or remove it")
    # YAML parsers keep the last of two equal keys, which would silently drop an API key.
    root = yaml.compose(raw)
    names = Counter(_name(str(key.value)) for key, _ in root.value) if root and settings else {}
    if twice := [name for name, times in names.items() if times > 1]:
        raise InvalidValue(f"{path} has {twice[0]} twice; give it once, with a list if need be")
    return [
        word
        for key, value in settings.items()
        if value is not None
        for word in _words(f"--{str(key).lstrip('-')}", value, texts.get(key, value))
    ]


def _name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].replace("_", "-")


def _words(flag: str, value: Any, text: Any) -> list[str]:
    if isinstance(value, list):
        items = zip(value, text, strict=True)
        return [word for item in items for word in _words(flag, *item)] or [flag]
    return [f"{flag}={json.dumps(value, default=str) if isinstance(value, dict) else text}"]
