"""Standard output, which may be a file on a full disk."""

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
