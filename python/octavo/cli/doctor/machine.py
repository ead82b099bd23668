"""The build, the processors, the memory and the GPUs, and whether they suit each other."""

import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from octavo import ops
from octavo.cli.doctor.findings import Fact, Finding, Problem
from octavo.core.system.cgroups import cpu_quota
from octavo.core.validation import InvalidValue
from octavo.runner.device import resolve_device
from octavo.runner.memory.host import describe_bytes, free_host_memory
from octavo.runner.threads import follow_cpu_quota

_LITTLE_MEMORY = 1 << 30
_SHOW_GPUS = {"cuda": "--gpus all", "rocm": "--device /dev/kfd --device /dev/dri"}


def build() -> Iterator[Finding]:
    yield Fact("backend", ops.build_backend())
    yield Fact("architectures", " ".join(ops.gpu_architectures()) or "none")
    level, levels = ops.cpu_level(), ops.cpu_levels()
    yield Fact("cpu level", f"{level} (of {', '.join(levels)})")
    if level != levels[-1]:
        cause = f"The kernels use {level}, though this processor has {levels[-1]}."
        yield Problem(cause, "Unset OCTAVO_CPU_LEVEL.", serious=False)


def host() -> Iterator[Finding]:
    model = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    yield Fact("cpu", model[1] if model else platform.machine())
    follow_cpu_quota()
    allowed, threads = _allowed_processors(), torch.get_num_threads()
    cores = f"{psutil.cpu_count(logical=False)} cores, {psutil.cpu_count()} hardware threads"
    yield Fact("topology", f"{cores}, {allowed} allowed; kernels use {threads}")
    for node in sorted(Path("/sys/devices/system/node").glob("node[0-9]*")):
        yield Fact("", f"NUMA {node.name}: processors {_read(node / 'cpulist').strip()}")
    if threads > allowed:
        cause = f"{threads} threads spin while they wait, and only {allowed} can run at once."
        yield Problem(cause, f"Set OMP_NUM_THREADS={allowed}.", serious=False)
    runtimes = set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*\.so\S*", _read("/proc/self/maps")))
    if len(runtimes) > 1:
        yield Problem(
            f"Two OpenMP runtimes compete for the processors: {', '.join(sorted(runtimes))}.",
            "Build Octavo with g++, whose runtime is torch's, and check LD_PRELOAD.",
            serious=False,
        )
    free, total = free_host_memory(), psutil.virtual_memory().total
    yield Fact("memory", f"{describe_bytes(free)} free of {describe_bytes(total)}")
    if free < _LITTLE_MEMORY:
        cause = f"Only {describe_bytes(free)} of memory is free, which few models fit in."
        yield Problem(cause, "Close other programs, or raise the container's limit.", serious=False)


def gpus() -> Iterator[Finding]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    built_for = toolkit if torch.version.hip or torch.version.cuda else "the CPU only"
    yield Fact("gpus", f"{count or 'none'} that torch can use; it is built for {built_for}")
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        kind = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        others = (other for other in range(count) if other != index)
        peers = [str(peer) for peer in others if torch.cuda.can_device_access_peer(index, peer)]
        memory, links = describe_bytes(gpu.total_memory), ", ".join(peers) or "none"
        yield Fact(f"cuda:{index}", f"{gpu.name}, {kind}, {memory}; direct access to: {links}")
        try:
            resolve_device(f"cuda:{index}")
        except InvalidValue as error:
            yield _unusable(str(error))
    if not count:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resolve_device("auto")  # Warns if there is a GPU that cannot be used.
        yield from (_unusable(str(warning.message)) for warning in caught)
        if not caught and (backend := ops.build_backend()) != "cpu":
            yield Problem(
                f"This is a {backend} build, but no GPU is in sight, so models run on the CPU.",
                f"If there is one, install its driver, or give docker {_SHOW_GPUS[backend]}.",
                serious=False,
            )


def devices(name: str) -> list[torch.device]:
    """The devices that `name` stands for and that this build can use."""
    if name != "auto":
        return [resolve_device(name)]
    found = [torch.device("cpu")]
    for index in range(torch.cuda.device_count()):
        with suppress(InvalidValue):  # `gpus` has said why.
            found.append(resolve_device(f"cuda:{index}"))
    return found


def _allowed_processors() -> int:
    visible = len(os.sched_getaffinity(0))
    return min(visible, cpu_quota() or visible)


def _unusable(reason: str) -> Problem:
    if "driver version is insufficient" in reason:
        return Problem(reason, "Update the driver, or install the wheel for an older CUDA.")
    cure = "torch and Octavo must both be built for this GPU: see docs/guide/install.md."
    if torch.version.cuda and ops.build_backend() != "cuda":
        major = torch.version.cuda.partition(".")[0]
        cure = (
            f"Or, with no compiler, install the wheel for CUDA {major}: see docs/guide/install.md."
        )
    return Problem(reason, cure)


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
