"""The parser that scripts hand to `EngineArgs.add_cli_args`."""

import sys
from argparse import ArgumentParser
from typing import Any


class FlexibleArgumentParser(ArgumentParser):
    """An `ArgumentParser` whose flags may be typed with underscores for their dashes."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args(list(map(self._dashed, words)), namespace)

    def _dashed(self, word: str) -> str:
        flag, equals, value = word.partition("=")
        dashed = flag.replace("_", "-")
        return dashed + equals + value if dashed in self._option_string_actions else word
