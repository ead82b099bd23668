#!/usr/bin/env python
"""Write docs/reference/options.md and vllm-flags.md from the options and the table of vLLM's."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

from octavo.core.arguments.environment import ENVIRONMENT
from octavo.core.arguments.resolution import SERVING
from octavo.core.arguments.rows import Case, Row
from octavo.core.arguments.server import WITHOUT_SERVER
from octavo.core.arguments.shapes import SHORT_FLAGS, flag_of
from octavo.core.arguments.values import VALUES
from octavo.core.options import EngineOptions
from octavo.server.options import ApiOptions, HttpOptions

FOLDER = Path(__file__).parents[2] / "docs/reference"
GROUPS = *get_type_hints(EngineOptions).values(), ApiOptions, HttpOptions
INTRODUCTION = """\
# Options

Each is a keyword of `LLM` and `AsyncLLM`, where `None` means the default, and a flag with dashes
for underscores. A boolean flag has a `--no-` form. The last two groups are flags of `octavo serve`
only, and the first of them of `octavo run-batch` too.
`tools/docs/write_options.py` writes this page.
"""
FLAGS_INTRODUCTION = """\
# vLLM's flags

What Octavo does with each flag of `vllm serve` in vLLM 0.36.0, and with some that older releases
had. Octavo's own flags are listed too. The engine's are also keywords of `LLM` and `EngineArgs`,
with underscores. [Moving from vLLM](../guide/from-vllm.md#launch-lines) explains the three answers.
A refused flag is accepted with vLLM's default value.
`tools/docs/write_options.py` writes this page.
"""
WITHOUT_SERVER_INTRODUCTION = """\
## Without a server

`LLM`, `EngineArgs` and the other commands answer these differently.
"""
VARIABLES_INTRODUCTION = """\
## Environment variables

A flag, a keyword or a config file outranks a variable. `VLLM_API_KEY` is [the API
key](../guide/server.md#access). Any other `VLLM_` variable has no effect, and the log names it.
"""


def render() -> str:
    lines = [INTRODUCTION]
    for group in GROUPS:
        title = group.__doc__.splitlines()[0].rstrip(".")
        lines += [f"## {title}\n", "| Option | Default | Meaning |", "|---|---|---|"]
        for option in fields(group):
            default = "" if option.default in (None, (), "") else f"`{option.default}`"
            lines.append(f"| `{option.name}` | {default} | {option.metadata['help']} |")
        lines.append("")
    return "\n".join(lines)


def render_flags() -> str:
    own = [option.name for group in GROUPS for option in fields(group)]
    answers = {name: answer(row) for name, row in SERVING.items()}
    answers |= dict.fromkeys([*own, "config", "dry_run", "hf_token"], "Honoured.")
    answers |= {name: f"{answer(row)} Otherwise honoured." for name, row in VALUES.items()}
    short = {name: f", `{flag}`" for flag, name in SHORT_FLAGS.items()}
    flags = {f"`{spelled(name)}`{short.get(name, '')}": answers[name] for name in sorted(answers)}
    offline = {f"`{name}`": answer(row) for name, row in WITHOUT_SERVER.items()}
    variables = {f"`{name}`": answer(row) for name, row in ENVIRONMENT.items()}
    parts = (
        (FLAGS_INTRODUCTION, "Flag", flags),
        (WITHOUT_SERVER_INTRODUCTION, "Argument", offline),
        (VARIABLES_INTRODUCTION, "Variable", variables),
    )
    lines = []
    for introduction, title, rows in parts:
        lines += [introduction, f"| {title} | In Octavo |", "|---|---|"]
        lines += [*(f"| {name} | {text} |" for name, text in rows.items()), ""]
    return "\n".join(lines)


def spelled(name: str) -> str:
    whole, dot, key = name.partition(".")
    return flag_of(whole) + dot + key


def answer(row: Row) -> str:
    """A sentence or two for each case. vLLM's default is left out, as it is always accepted."""
    cases = [
        case for case in row.cases if case.note or case.option or case.values != (row.default,)
    ]
    texts = []
    for case in cases:
        text = f"{case.kind}{target(case)}. {case.note}".strip()
        if case.values and not (len(cases) == 1 and isinstance(row.default, bool)):
            text = f"{', '.join(f'`{value}`' for value in case.values)}: {text}"
        elif texts:
            text = f"Otherwise {text}" if cases[0].values else f"Without a server, {text}"
        texts.append(text[0].upper() + text[1:])
    return " ".join(texts)


def target(case: Case) -> str:
    value = "" if case.fixed is None or case.fixed is True else f" {case.fixed}"
    return f" as `{spelled(case.option)}{value}`" if case.option else ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if one is out of date")
    check = parser.parse_args().check
    for name, text in ("options.md", render()), ("vllm-flags.md", render_flags()):
        if not check:
            (FOLDER / name).write_text(text)
        elif (FOLDER / name).read_text() != text:
            sys.exit(f"docs/reference/{name} is out of date; run tools/docs/write_options.py")
