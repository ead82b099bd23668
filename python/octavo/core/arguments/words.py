"""Reading a value from its text, as in a flag or an environment variable."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

_SUFFIXES = {
    "": 1,
    **{letter: 1000**power for power, letter in enumerate("kmgt", 1)},
    **{letter: 1024**power for power, letter in enumerate("KMGT", 1)},
}
_CONSTANTS = {"true": True, "false": False}


def count_of(text: str) -> int:
    """A whole number, which may have a suffix: 25.6k is 25,600, and 32K is 32,768."""
    match = re.fullmatch(r"([+-]?\d+(?:_\d+)*(?:\.\d+(?=\D))?)([kmgtKMGT]?)", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a whole number, such as 4096, 4K (4,096) or 4k (4,000)")
    return int(Decimal(match[1]) * _SUFFIXES[match[2]])


def value_of(text: str) -> Any:
    """What a text of no known type stands for: JSON, a count, or else itself."""
    for read in json.loads, count_of:
        with suppress(ValueError):
            return read(text)
    return _CONSTANTS.get(text.lower(), text)
