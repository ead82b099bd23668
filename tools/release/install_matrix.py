#!/usr/bin/env python3
"""Installs Octavo in every supported way, each in a fresh environment, and prints a table.

In each, `octavo generate` must answer and `octavo doctor` must pass. Under the oldest and the
newest torch, every op must also compile. It needs uv, and the sdist and wheels of tools/build-wheel
for the same Pythons. The git rows install the last commit.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Row:
    """One way to install Octavo."""

    source: str
    """wheel, sdist, git, or a local version such as cu130."""
    installer: str
    python: str
    beside: tuple[str, ...] = ()
    """Installed first, and not to be touched. Without them the installer takes the newest."""
    compiles: bool = False
    """Whether to try torch.compile, whose releases differ in what they can trace."""

    @property
    def name(self) -> str:
        age = "oldest" if self.beside else "newest"
        return f"{self.source}-{self.installer}-{version_of(self.python)}-{age}"


class Failure(Exception):
    """The reason why a row failed."""


def run(*command: str | Path, cwd: Path | None = None) -> str:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=3600)
    if result.returncode:
        raise Failure(f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}")
    return result.stdout


def version_of(python: str) -> str:
    return run(python, "-c", "import sys; print(*sys.version_info[:2], sep='.')").strip()


def oldest(package: str) -> str:
    declared = re.search(rf'"{package}>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert declared, f"pyproject.toml gives {package} no lower bound"
    return f"{package}=={declared[1]}"


def rows(pythons: list[str], dist: Path) -> Iterator[Row]:
    first, old = pythons[0], (oldest("torch"), oldest("transformers"))
    yield from (Row("wheel", "uv", python, compiles=python == first) for python in pythons)
    yield from (Row("wheel", "pip", first, old), Row("wheel", "uv", first, old, compiles=True))
    for source in "sdist", "git":
        yield from (Row(source, "pip", first, old), Row(source, "uv", first))
    for local in sorted({wheel.name.split("+")[1].split("-")[0] for wheel in dist.glob("*+*.whl")}):
        yield Row(local, "uv", first, old if local.startswith("cu12") else ())


def requirement(row: Row, dist: Path) -> str:
    if row.source == "git":
        return f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"
    local = "" if row.source == "wheel" else re.escape(f"+{row.source}")
    tag = "cp" + version_of(row.python).replace(".", "")
    pattern = r"[\d.]+tar\.gz" if row.source == "sdist" else rf"[\d.]+{local}-{tag}-.*\.whl"
    found = [file for file in dist.iterdir() if re.fullmatch(f"octavo-{pattern}", file.name)]
    if len(found) != 1:
        raise Failure(f"{dist} must hold one {row.source} for {tag}; run tools/build-wheel")
    return str(found[0])


def attempt(row: Row, dist: Path, home: Path) -> list[str]:
    """Install and run one row. Returns the versions of torch and transformers that it used."""
    python, target = home / "bin/python", requirement(row, dist)
    uv = "uv", "pip", "install", "--python", python
    run("uv", "venv", "--python", row.python, *["--seed"] * (row.installer == "pip"), home)

    def theirs() -> dict[Path, int]:
        records = [
            *home.glob("lib/*/*/torch-*/RECORD"),
            *home.glob("lib/*/*/transformers-*/RECORD"),
        ]
        return {record: record.stat().st_mtime_ns for record in records}

    if row.beside:
        run(*uv, *row.beside, cwd=home)
    before = theirs()
    pip = python, "-m", "pip", "install", "--no-compile"
    run(*(pip if row.installer == "pip" else uv), target, cwd=home)
    if row.beside and (len(before) != 2 or theirs() != before):
        raise Failure("installing Octavo replaced torch or transformers")

    octavo, prompt = home / "bin/octavo", "The capital of France is"
    answer = run(octavo, "generate", "--model", MODEL, "--raw", "--max-tokens=4", prompt, cwd=home)
    if "Paris" not in answer:
        raise Failure(f"the answer was {answer!r}")
    report = run(octavo, "doctor", cwd=home)
    backend = {"cu": "cuda", "ro": "rocm"}.get(row.source[:2], r"\w+")
    if "OpenMP" in report or not re.search(rf"backend +{backend}", report):
        raise Failure(report)
    if row.compiles:
        run(*uv, "hypothesis", "pytest", "pytest-timeout", cwd=home)
        tests = "tests/ops/test_compile.py", "-k", "compiles and not gpu"
        run(python, "-m", "pytest", *tests, cwd=ROOT)
    listed = json.loads(run("uv", "pip", "list", "--python", python, "--format=json"))
    versions = {package["name"]: package["version"] for package in listed}
    return [versions["torch"], versions["transformers"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regex of rows, as in git-uv-3.11")
    parser.add_argument("--python", action="append", help="repeat it; the first has every row")
    parser.add_argument("--dist", type=Path, default=ROOT / "dist", help="default: dist")
    args = parser.parse_args()
    pythons = args.python or [sys.executable]
    if missing := [program for program in ("uv", *pythons) if not shutil.which(program)]:
        parser.error(f"not on the PATH: {', '.join(missing)}")
    if not args.dist.is_dir():
        parser.error(f"there is no {args.dist}; run tools/build-wheel sdist cpu")
    dist = args.dist.resolve()
    chosen = [row for row in rows(pythons, dist) if re.search(args.only, row.name)]
    if not chosen:
        parser.error(f"no row matches {args.only}")

    print("| From | By | Python | torch | transformers | Both there already | Result |")
    print("|---" * 7 + "|", flush=True)
    failed = []
    for row in chosen:
        with tempfile.TemporaryDirectory() as folder:
            try:
                versions, result = attempt(row, dist, Path(folder) / "env"), "answers"
            except (Failure, subprocess.TimeoutExpired) as failure:
                print(f"{row.name}: {failure}", file=sys.stderr)
                versions, result = ["", ""], "FAILED"
                failed.append(row.name)
        cells = row.source, row.installer, version_of(row.python), *versions
        print("|", " | ".join([*cells, "yes" if row.beside else "no", result]), "|", flush=True)
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
