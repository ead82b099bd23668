"""Standard output, which may be a file on a full disk, and asides to the user."""

import os
import sys

from octavo.core.system.files import writing


def show(text: str = "", end: str = "\n") -> None:
    with writing("standard output"):
        try:
            print(text, end=end, flush=True)
        except OSError:
            # Or Python would try the rest again as it exits, and report that too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def note(text: str, end: str = "\n") -> None:
    """Write an aside to standard error, dimmed if that is a terminal."""
    if text and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        text = f"\x1b[2m{text}\x1b[22m"
    print(text, end=end, file=sys.stderr, flush=True)
