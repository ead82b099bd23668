"""Runs the CPU kernels of levels that this machine lacks: Arm's under qemu, and x86's on models of
their instructions. `python -m tests.levels` only builds them.
"""

import enum
import functools
import os
import platform
import shutil
import struct
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

from octavo.ops.runtime.native import _C, KERNELS
from tests import cmake

SOURCE = Path(__file__).parent
BUILD = SOURCE.parents[1] / "build" / "levels"
# In the order of DType in csrc/core/tensor.h.
DTYPES = "float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int8 uint8 int32 int64"
DTYPES = [getattr(torch, name) for name in DTYPES.split()]


@dataclass(frozen=True)
class Machine:
    name: str
    compiler: str = "c++"
    emulator: tuple = ()

    def is_available(self):
        tools = self.compiler, *self.emulator[:1]
        is_avx2 = platform.machine() == "x86_64" and "avx2" in _C.cpu_levels()
        return is_avx2 and all(map(shutil.which, tools))

    @functools.cache  # noqa: B019
    def build(self):
        folder = BUILD / self.name
        flags = [f"-DCMAKE_CXX_COMPILER={self.compiler}"]
        if self.emulator:
            flags += ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={self.name}"]
        cmake.build(SOURCE, folder, *flags)
        return folder / "_C"


X86 = Machine("x86_64")
ARM = Machine("aarch64", "aarch64-linux-gnu-g++", ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"))


class Driver:
    """The process of driver.cpp, which has the protocol."""

    def __init__(self, *command):
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=environment, **pipes)
        self.levels = self._process.stdout.readline().decode().split()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.__exit__(*exception)

    def call(self, level, name, *arguments):
        storages = {}
        fields = b"".join(_field(argument, storages) for argument in arguments)
        contents = [torch.empty(0, dtype=torch.uint8).set_(s).numpy() for s in storages.values()]
        send, replies = self._process.stdin.write, self._process.stdout
        send(_ints(self.levels.index(level), torch.get_num_threads(), len(name)) + name.encode())
        send(_ints(len(contents)))
        for content in contents:
            send(_ints(len(content)))
            send(content)
        send(fields)
        self._process.stdin.flush()
        error = replies.readline()
        assert error, f"{name} crashed at the level {level}"
        for content in contents:
            replies.readinto(content)
        if error.strip():
            raise ValueError(f"{name}: {error.decode().strip()}")


def _ints(*values):
    return struct.pack(f"{len(values)}q", *values)


def _field(value, storages):
    if value is None:
        return _ints(-1)
    if not isinstance(value, torch.Tensor):
        return struct.pack("d", value.value if isinstance(value, enum.Enum) else value)
    storage = value.untyped_storage()
    key = storage.data_ptr(), storage.nbytes()
    storages.setdefault(key, storage)
    place = list(storages).index(key), value.storage_offset() * value.itemsize
    axes = (n for axis in zip(value.shape, value.stride(), strict=True) for n in axis)
    return _ints(value.dim(), DTYPES.index(value.dtype), *place, *axes)


@dataclass(frozen=True)
class EmulatedCpu:
    """While one is selected, every op runs in its machine's driver. Nothing can be recorded."""

    machine: Machine
    level: str
    own_ops: tuple = ()
    """Parts of its op tests' names, if it has kernels of its own for only some ops."""
    device = "cpu"

    def __str__(self):
        return f"emulated-{self.machine.name}-{self.level}"

    @contextmanager
    def selected(self):
        if not self.machine.is_available():
            pytest.skip("needs an x86 machine with AVX2, and for Arm a cross compiler and qemu")
        with Driver(*self.machine.emulator, self.machine.build()) as driver:

            def calls(names):
                return {name: functools.partial(driver.call, self.level, name) for name in names}

            with (
                mock.patch.multiple(_C, cpu_level=lambda: self.level, **calls(KERNELS)),
                mock.patch.multiple(_C.loading, **calls(n for n in dir(_C.loading) if n[0] != "_")),
            ):
                yield self

    def has_kernels_for(self, test):
        return not self.own_ops or any(op in test for op in self.own_ops)

    def supports(self, dtype):
        return True

    def call(self, op, *args, **kwargs):
        return op(*args, **kwargs)


_PRODUCTS = "gemm", "fused_moe", "experts", "a_token_has"
LEVELS = [
    EmulatedCpu(X86, "avx_vnni", _PRODUCTS),
    EmulatedCpu(X86, "avx512"),
    EmulatedCpu(X86, "avx512_vnni", _PRODUCTS),
    EmulatedCpu(X86, "avx512_bf16", (*_PRODUCTS, "attention")),
    EmulatedCpu(X86, "amx", _PRODUCTS),
    EmulatedCpu(ARM, "portable"),
    EmulatedCpu(ARM, "neon_dot", _PRODUCTS),
    EmulatedCpu(ARM, "neon_i8mm", _PRODUCTS),
    EmulatedCpu(ARM, "neon_bf16", _PRODUCTS),
]
