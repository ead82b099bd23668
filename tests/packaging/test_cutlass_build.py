"""The build's choices by toolkit version, which need no toolkit to test."""

import configparser
import runpy
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASE = "75;80;89;90a;100;120"


@pytest.mark.parametrize(
    ("family", "version", "archs", "expected"),
    [
        ("sm90a", "11.8.89", RELEASE, ""),
        ("sm90a", "12.0.76", RELEASE, "90a-real"),
        ("sm90a", "13.0.88", "80;90;100", ""),
        ("sm89", "12.3.107", RELEASE, ""),
        ("sm89", "12.4.131", RELEASE, "89-real;100-real;120-real;120-virtual"),
        ("sm89", "13.0.88", "80;86;90a", ""),
        ("sm80", "11.8.89", "75;80;90", "80-real;90-real;90-virtual"),
        ("sm80", "13.0.88", "75;90a", ""),
        ("sm80", "13.0.88", "100a", "100a-real;100-virtual"),
    ],
)
def test_version_guard(tmp_path, family, version, archs, expected):
    script = tmp_path / "ask.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.26)\ninclude("{ROOT}/cmake/cutlass_kernels.cmake")\n'
        f'octavo_cutlass_architectures(out {family} {version} {archs})\nmessage("${{out}}")\n'
    )
    result = subprocess.run(["cmake", "-P", script], capture_output=True, text=True, check=True)
    assert result.stderr.strip() == expected


def test_only_a_cuda_build_without_the_headers_asks_for_their_wheel(tmp_path, monkeypatch):
    copy = tmp_path / "cmake/build_backend.py"
    copy.parent.mkdir()
    copy.write_text((ROOT / "cmake/build_backend.py").read_text())
    backend = runpy.run_path(str(copy))

    def asks(settings=None):
        return backend["CUTLASS"] in backend["get_requires_for_build_wheel"](settings)

    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in "OCTAVO_BACKEND", "CUTLASS_DIR":
        monkeypatch.delenv(name, raising=False)
    assert not asks()
    assert asks({"cmake.define.OCTAVO_BACKEND": "cuda"})
    (tmp_path / "nvidia-smi").touch(0o755)
    assert asks()
    assert not asks({"cmake.define.CUTLASS_DIR": "/somewhere"})
    monkeypatch.setenv("OCTAVO_BACKEND", "cpu")
    assert not asks()
    monkeypatch.setenv("OCTAVO_BACKEND", "cuda")
    (tmp_path / "third_party/cutlass/include").mkdir(parents=True)
    assert not asks()


def test_cloning_does_not_fetch_the_submodule():
    """Or `pip install git+...` would fail wherever GitHub is out of reach."""
    modules = configparser.ConfigParser()
    modules.read(ROOT / ".gitmodules")
    assert modules['submodule "third_party/cutlass"']["update"] == "none"


@pytest.mark.parametrize(
    ("major", "minor", "ordered"), [(12, 4, False), (12, 5, True), (13, 0, True)]
)
def test_ordered_metadata_only_where_the_toolkit_has_it(major, minor, ordered):
    version = f"-D__CUDACC_VER_MAJOR__={major}", f"-D__CUDACC_VER_MINOR__={minor}"
    folders = f"-I{ROOT}/tests/emulator", f"-I{ROOT}/csrc"  # The first stands in for the toolkit.
    command = ["c++", "-E", "-w", "-xc++", *version, *folders, ROOT / "csrc/gpu/device/ptx.h"]
    source = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert '"mma.sp' in source and ("::ordered_metadata" in source) == ordered
