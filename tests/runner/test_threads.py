"""Threads follow a container's CPU quota."""

import os
from functools import partial

import psutil
import pytest
import torch

from octavo.core.system import cgroups, processes

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        ("0::/", {"cpu.max": "350000 100000\n"}, 3),
        ("0::/", {"cpu.max": "5000 10000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "800000 100000"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/a", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("2:cpu:/\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, None),
    ],
)
def test_a_quota_is_read_from_either_version(tmp_path, listing, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing + "\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(("quota", "variable", "expected"), [(2, "", 2), (16, "", 8), (2, "8", 8)])
def test_the_kernels_keep_within_the_quota(
    make_llm, monkeypatch, request, quota, variable, expected
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    torch.set_num_threads(8)
    make_llm()
    assert torch.get_num_threads() == expected


def test_ranks_divide_the_quota(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 6)
    child = processes.Child("octavo.executor.worker", siblings=2)
    with child.socket:
        threads = psutil.Process(child._process.pid).environ()["OMP_NUM_THREADS"]
        child.end(patience=0)
    assert threads == "3"
