import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from octavo.cli import main

ROOT = Path(__file__).parents[1]
RUN = ["README.md", "docs/api.md", "docs/distributed.md", "docs/speculation.md"]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.M | re.S)
    return [block for page in RUN for block in pattern.findall((ROOT / page).read_text())]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda _: "block")
def test_python_blocks_run(code, capsys):
    exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("line", re.findall(r"^\$ octavo (.*)", "".join(blocks("console")), re.M))
def test_commands_run(line, capsys):
    main(shlex.split(line))
    assert capsys.readouterr().out.strip()


def test_the_options_page_is_current():
    subprocess.run([sys.executable, ROOT / "tools/write-options-page", "--check"], check=True)


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
