#!/usr/bin/env python
"""Write docs/reference/options.md from the options' definitions."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

from octavo.core.options import EngineOptions
from octavo.server.options import ApiOptions, HttpOptions

PAGE = Path(__file__).parents[2] / "docs/reference/options.md"
INTRODUCTION = """\
# Options

Each is a keyword of `LLM` and `AsyncLLM`, where `None` means the default, and a flag with dashes
for underscores. A boolean flag has a `--no-` form. The last two groups are flags of `octavo serve`
only, and the first of them of `octavo run-batch` too.
`tools/docs/write_options.py` writes this page.
"""


def render() -> str:
    lines = [INTRODUCTION]
    for group in *get_type_hints(EngineOptions).values(), ApiOptions, HttpOptions:
        title = group.__doc__.splitlines()[0].rstrip(".")
        lines += [f"## {title}\n", "| Option | Default | Meaning |", "|---|---|---|"]
        for option in fields(group):
            default = "" if option.default in (None, (), "") else f"`{option.default}`"
            lines.append(f"| `{option.name}` | {default} | {option.metadata['help']} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if it is out of date")
    if not parser.parse_args().check:
        PAGE.write_text(render())
    elif PAGE.read_text() != render():
        sys.exit("docs/reference/options.md is out of date; run tools/docs/write_options.py")
