"""The checks that come before a build, and the one on its size."""

import random
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def cmake(folder, *arguments, env=None):
    command = [shutil.which("cmake"), *arguments]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return result.returncode, result.stderr.strip()


def ask(folder, call):
    lines = "cmake_minimum_required(VERSION 3.26)", f"include({ROOT}/cmake/preflight.cmake)", call
    (folder / "ask.cmake").write_text("\n".join([*lines, 'message("${out}")']))
    return cmake(folder, "-P", "ask.cmake")


def assert_one_line(outcome, *phrases):
    status, text = outcome
    assert status and any(all(p in line for p in phrases) for line in text.splitlines()), text


def test_a_missing_compiler(tmp_path):
    env = {"PATH": str(tmp_path)}
    make = f"-DCMAKE_MAKE_PROGRAM={shutil.which('make')}"
    outcome = cmake(tmp_path, "-S", ROOT, "-B", ".", make, env=env)
    assert_one_line(outcome, "no working C++ compiler", "or use a wheel")


@pytest.mark.parametrize(
    ("says", "phrases"),
    [
        ("echo 'Cuda compilation tools, release 11.4, V11.4.152'", ("is CUDA 11.4", "use a wheel")),
        (
            "echo 'unsupported GNU version! gcc versions later than 12 are not supported! The' >&2",
            ("later than 12", "CUDAHOSTCXX", "newer toolkit"),
        ),
    ],
)
def test_a_toolkit_that_is_too_old(tmp_path, says, phrases):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\n{says}\n")
    nvcc.chmod(0o755)
    assert_one_line(ask(tmp_path, f"octavo_check_nvcc({nvcc})"), *phrases)


def test_cutlass_jobs_fit_in_memory(tmp_path):
    for arguments, jobs in ("2000 80", "1"), ("7000 80 90a", "1"), ("64000 90a", "10"):
        assert ask(tmp_path, f"octavo_cutlass_jobs(out {arguments})") == (0, jobs)
    assert_one_line(ask(tmp_path, "octavo_cutlass_jobs(out 3000 90a)"), "3000 MB", "leave 90a out")


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "memory.max").write_text("50000000\n")
    assert ask(tmp_path, f"octavo_free_memory(out {tmp_path})") == (0, "50")
    (tmp_path / "memory.max").write_text("max\n")
    assert int(ask(tmp_path, f"octavo_free_memory(out {tmp_path})")[1]) > 50


def test_the_size_check_names_the_largest_part(tmp_path):
    wheel = tmp_path / "a.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(5_000_000))
        archive.writestr("noise", random.randbytes(1_500_000))
    command = [sys.executable, ROOT / "tools/release/check_wheel_size.py", wheel]
    assert subprocess.run(command, capture_output=True).returncode == 0
    over = subprocess.run([*command, "--limit", "1"], capture_output=True, text=True)
    assert over.returncode and "over 1 MB: a.whl" in over.stderr
    assert over.stdout.splitlines()[1].endswith("noise")
