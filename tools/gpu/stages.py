"""The commands of each stage."""

import re
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tools.gpu import install
from tools.gpu.install import PATH, PYTHON
from tools.gpu.jobs import ROOT, Job

# The first two have the targets for an H100. The stage's time may not reach the last.
SPEED_GROUPS = ["targets", "llama", "attention", "products", "experts", "invariance", "qwen_moe"]
SPEED_GROUPS += ["rowwise", "adapters", "recurrent", "blocks"]

# A kernel that hangs cannot be interrupted by a signal, and a thread can still say where it is.
_PYTEST = PYTHON, "-m", "pytest", "--verbose", "--tb=short", "--timeout-method=thread"
_PYTEST += "--timeout=90", "-p", "pytest_timeout", "-p", "no:cacheprovider", "-rfE", "--color=no"
# The machine's own plug-ins would slow every start, and may fail it.
_ONLINE = {"PATH": PATH, "COLUMNS": "300", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
_ENV = _ONLINE | {"HF_HUB_OFFLINE": "1"}
_MARKED = re.compile(
    r"^(@|pytestmark = )pytest\.mark\.(gpu$|parametrize.*GPU_BACKENDS)|marks=.*mark\.gpu", re.M
)
_TAKES_A_DEVICE = re.compile(r"def test_\w+\([^)]*\b(backend|gpu|nvidia)\b")


class Stage(NamedTuple):
    """Jobs that share a log and a part of the time."""

    name: str
    jobs: Callable[[Namespace], Iterable[Job]]
    weight: int = 0
    side_by_side: bool = False
    may_stay_unfinished: bool = False


def gpu_test_files(of_ops: bool) -> list[Path]:
    """The test files with GPU tests, longest first, so that the last to start ends soon."""
    files = [
        f for f in ROOT.glob("tests/**/test_*.py") if f.is_relative_to(ROOT / "tests/ops") == of_ops
    ]
    signs = (_MARKED, _TAKES_A_DEVICE) if of_ops else (_MARKED,)
    found = [file for file in files if any(sign.search(file.read_text()) for sign in signs)]
    found.sort(key=lambda file: ("real_" not in file.name, -file.stat().st_size))
    return [file.relative_to(ROOT) for file in found]


def _tests(file: Path, options: Namespace, *more: str) -> Job:
    if options.rehearse:
        more += ("--one-case-each",)
    threads = {"OMP_NUM_THREADS": "1" if options.rehearse else "2", "OMP_WAIT_POLICY": "passive"}
    return Job(str(file), (*_PYTEST, file, "-m", "gpu and not slow", *more), _ENV | threads)


def _ops(options: Namespace) -> Iterator[Job]:
    return (_tests(file, options) for file in gpu_test_files(of_ops=True))


def _models(options: Namespace) -> Iterator[Job]:
    if options.model:
        model = Path(options.model).resolve() if Path(options.model).is_dir() else options.model
        test = "tests/models/test_gpu_text.py"
        env = _ONLINE | {"OCTAVO_TEST_MODEL": str(model)}
        yield Job(
            f"the text of {options.model}", (*_PYTEST, test, "-m", "gpu", "-rP", "--timeout=0"), env
        )
    yield from (_tests(file, options) for file in gpu_test_files(of_ops=False))


def _speed(options: Namespace) -> Iterator[Job]:
    for group in SPEED_GROUPS:
        rehearse = ["--rehearse"] * options.rehearse
        most = 180 if group == "llama" else 90  # It loads and times its model twice.
        yield Job(group, (PYTHON, "-m", "tools.gpu.speed", group, *rehearse), _ENV, most)


def _sanitizer(options: Namespace) -> Iterator[Job]:
    """Jobs under compute-sanitizer. The emulator has its own checks, and AMD lacks the tool."""
    if options.rehearse or not (program := shutil.which("compute-sanitizer", path=PATH)):
        return
    ours = program, "--error-exitcode=1", "--kernel-name", "kns=octavo"
    ours += ("--report-api-errors=no",)  # Torch provokes some on purpose, and we raise ours.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # Or an overrun stays inside torch's pool.
    for tool in "memcheck", "racecheck":
        for file in gpu_test_files(of_ops=True):
            if "real_" not in file.name:
                job = _tests(file, options, "--one-case-each", "-k", "gpu-default")
                command = *ours, f"--tool={tool}", *job.command
                yield Job(f"{tool} {job.name}", command, job.env | uncached)


STAGES = {
    stage.name: stage
    for stage in (
        Stage("build", install.jobs),
        Stage("ops", _ops, weight=4, side_by_side=True),
        Stage("models", _models, weight=4, side_by_side=True),
        Stage("speed", _speed, weight=5),
        Stage("sanitizer", _sanitizer, weight=1, side_by_side=True, may_stay_unfinished=True),
    )
}
