"""The `octavo` command. A subcommand imports torch only when it runs, so help comes at once."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import octavo
from octavo.cli.bench import Bench
from octavo.cli.doctor import Doctor
from octavo.cli.flags import parse
from octavo.cli.lm_eval import LmEval
from octavo.cli.run_batch import RunBatch
from octavo.cli.serve import Serve
from octavo.cli.terminal import show
from octavo.cli.text import Chat, Generate
from octavo.core.outputs import GenerationError
from octavo.core.step import ExecutorFailed


@dataclass(frozen=True)
class Octavo:
    """The command line, as the subcommand that it names."""

    command: Generate | Chat | Serve | RunBatch | Bench | LmEval | Doctor


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["lm-eval"]:  # Its flags are the harness's to read.
            LmEval().run(tuple(words[1:]))
            return
        if words in (["--version"], ["-v"]):
            show(octavo.__version__)
            return
        parse(Octavo, words).command.run()
    except (ValueError, OSError, GenerationError, ExecutorFailed) as error:
        sys.exit(f"octavo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
