"""The `octavo` command. A subcommand imports torch only when it runs, so help comes at once."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from octavo.cli.bench import Bench
from octavo.cli.flags import parse
from octavo.cli.text import Chat, Generate


@dataclass(frozen=True)
class Octavo:
    command: Generate | Chat | Bench


def main(argv: Sequence[str] | None = None) -> None:
    try:
        parse(Octavo, argv).command.run()
    except ValueError as error:
        sys.exit(f"octavo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
