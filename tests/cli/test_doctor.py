import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from octavo import ops
from octavo.cli import main
from octavo.cli.doctor import kernels, machine, software
from octavo.ops.runtime.native import _C
from tests import emulator


def test_it_reports_and_finds_nothing_wrong(capsys):
    main(["doctor", "--device", "cpu"])
    report = capsys.readouterr().out
    for fact in torch.__version__, ops.cpu_level(), "topology", "free of", "No problems found":
        assert fact in report


def test_it_notices_a_wrong_kernel_and_a_gpu_going_unused(monkeypatch, capsys):
    norm = _C.norm
    monkeypatch.setattr(_C, "norm", lambda out, *rest: (norm(out, *rest), out.mul_(1.01)))
    monkeypatch.setattr(
        kernels, "TRIALS", {name: kernels.TRIALS[name] for name in ("copy", "norm")}
    )
    monkeypatch.setattr("octavo.runner.device._DRIVERS", {"rocm": Path(__file__)})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    report = capsys.readouterr().out
    assert "norm in float32: is off by" in report and "copy in" not in report
    assert "Report this output" in report and "built for this GPU" in report


@pytest.mark.parametrize(
    ("built", "drivers", "cure"),
    [("cuda", {}, "--gpus all"), ("cpu", {"cuda": Path(__file__)}, "the wheel for CUDA 12")],
)
def test_a_build_that_does_not_suit_the_machine(monkeypatch, built, drivers, cure):
    monkeypatch.setattr(ops, "build_backend", lambda: built)
    monkeypatch.setattr("octavo.runner.device._DRIVERS", drivers)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    _, problem = machine.gpus()
    assert cure in problem.cure and problem.serious == bool(drivers)


def test_threads_beyond_a_containers_quota_are_advised_against(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setenv("OMP_NUM_THREADS", "32")
    for quota, advised in (3, True), (None, False):
        monkeypatch.setattr(machine, "cpu_quota", lambda quota=quota: quota)
        assert ("Set OMP_NUM_THREADS=3." in [finding[1] for finding in machine.host()]) == advised


def test_it_names_a_package_that_is_too_old(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: "2.9.1" if n == "torch" else version(n))
    assert "Run: pip install 'torch>=2.10'" in [finding[1] for finding in software.versions()]


def test_it_works_when_torch_does_not(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "octavo", "doctor"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 1 and not result.stderr
    assert "torch does not load: libcudnn.so.9 is missing" in result.stdout


def test_a_gpu_passes(monkeypatch):
    monkeypatch.setattr(kernels, "TOLERANCE", [torch.bfloat16])
    with emulator.SM_90.selected():
        (fact,) = kernels.check(torch.device("cpu"))
    count = len(kernels.TRIALS | kernels.GPU_TRIALS | kernels.HOPPER_TRIALS)
    assert fact.text.startswith(f"{count} of {count} ")
