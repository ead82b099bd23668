"""Gets Octavo, and what its tests need, onto a machine that has no network."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from tools.gpu.jobs import ROOT, Job

WORK = ROOT / "build/gpu-check"
HOME = WORK / "env"
PYTHON = HOME / "bin/python"
_FOLDERS = HOME / "bin", Path(sys.executable).parent, os.environ["PATH"], "/usr/local/cuda/bin"
PATH = os.pathsep.join(map(str, _FOLDERS))

# What a machine with torch, transformers, peft and Pillow may still lack.
_TO_RUN = (
    "hypothesis",
    "llguidance>=1.9",
    "msgspec",
    "psutil",
    "pytest",
    "pytest-timeout",
    "soundfile>=0.12",
    "soxr",
    "tyro>=1.0",
)
# A rehearsal hides these, since a GPU machine need not have them.
_ABSENT = ["av", "fastapi", "httptools", "jsonschema", "lm_eval", "openai", "pydantic"]
_ABSENT += ["python_multipart", "ray", "schemathesis", "starlette", "uvicorn"]
_TO_COMPILE = "cmake>=3.26", "ninja", "pybind11>=3.0", "scikit-build-core>=0.11"
_CUTLASS = "nvidia-cutlass==4.2.0.0"  # Only its headers are used.

_DESCRIBE = """
import torch
from octavo import LLM, _C, ops
from octavo.runner.device import resolve_device
device, archs = resolve_device({device!r}), ops.gpu_architectures()
name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the emulator"
print(f"using {{name}}, torch {{torch.__version__}}, built for", ops.build_backend(), *archs)
print(_C.__file__)
"""


def fetch(folder: Path, python_version: str, prebuilt: Path | None) -> None:
    """Download wheels for the GPU machine. With a prebuilt one, it needs nothing to compile."""
    target = "--only-binary=:all:", "--python-version", python_version, "--dest", str(folder)
    download = sys.executable, "-m", "pip", "download", "--quiet", *target
    for wanted in [_TO_RUN] if prebuilt else [_TO_RUN + _TO_COMPILE, ("--no-deps", _CUTLASS)]:
        if subprocess.call([*download, *wanted]):
            sys.exit("gpu-check: pip could not download the wheels")
    for wheel in folder.glob("numpy-*.whl"):  # Some need it, and transformers has brought it.
        wheel.unlink()
    files = {file.resolve() for file in (*folder.iterdir(), prebuilt) if file}
    mebibytes = sum(file.stat().st_size for file in files) / 2**20
    print(f"{len(files)} files, {mebibytes:.1f} MiB, must travel with the checkout")


def jobs(options: Namespace) -> Iterator[Job]:
    _make_environment(_ABSENT if options.rehearse else [])
    env = {"PATH": PATH}
    pip = PYTHON, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile"
    links = ("--find-links", options.wheels) if options.wheels else ()
    needed = _TO_RUN if options.prebuilt else _TO_RUN + _TO_COMPILE
    yield Job("installing what is missing (see --wheels)", (*pip, *links, *needed), env)
    source: tuple[str | Path, ...] = (options.prebuilt,)
    if not options.prebuilt:
        source = "--no-build-isolation", f"--config-settings=build-dir={WORK / 'native'}", ROOT
        fetched = options.wheels.glob("nvidia_cutlass-*.whl") if options.wheels else []
        if archive := options.cutlass or max(fetched, default=None):
            env = env | {"CUTLASS_DIR": str(_unpack_cutlass(archive))}
    yield Job("installing Octavo", (*pip, "--no-deps", "--ignore-installed", *source), env)
    if options.rehearse:
        yield Job("building the emulator", (PYTHON, "-m", "tests.emulator"), env)
    describe = _DESCRIBE.format(device="cpu" if options.rehearse else "cuda")
    yield Job("finding the GPU", (PYTHON, "-c", describe), env)


def _make_environment(hidden: list[str]) -> None:
    """Make a venv that sees this Python's packages, but not an editable Octavo's import hook."""
    venv.create(HOME, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": HOME}, scheme="posix_prefix"))
    outer = [folder for folder in sys.path if folder.endswith("-packages")] + site.getsitepackages()
    (packages / "outer.pth").write_text("\n".join(outer) + "\n")
    (packages / "hide.pth").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n")


def _unpack_cutlass(archive: Path) -> Path:
    """The folder that has `include/cutlass`, from a wheel, a zip file or a tarball."""
    folder = WORK / "cutlass" / archive.name
    if not any(folder.glob("**/include/cutlass/cutlass.h")):
        try:
            shutil.unpack_archive(archive, folder, "zip" if archive.suffix == ".whl" else None)
        except OSError as error:
            sys.exit(f"cannot unpack {archive}: {error}")
    for header in folder.glob("**/include/cutlass/cutlass.h"):
        return header.parents[2]
    sys.exit(f"{archive} has no include/cutlass/cutlass.h")
