"""Local ranks get cores of their own."""

import os

import pytest

from octavo.core.system import cgroups, cores
from octavo.core.system.processes import Child
from tests.waiting import wait_until


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Eight cores of two threads, numbered as some boards do: the sockets take turns."""
    for cpu in range(16):
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        (topology := tmp_path / f"cpu{cpu}/topology").mkdir()
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: None)


@pytest.mark.parametrize(
    ("allowed", "expected", "threads"),
    [
        (range(16), [range(0, 16, 2), range(1, 16, 2)], 4),
        (range(16), [{0, 8, 2, 10}, {4, 12, 6, 14}, {1, 9, 3, 11}, {5, 13, 7, 15}], 2),
        (range(8), [{0, 2}, {4, 6, 1}, {3, 5, 7}], 2),
        ({0, 8, 2, 10}, [{0, 8}, {2, 10}], 1),
        ({3, 11}, [{3, 11}, {3, 11}], 1),
        ({20, 21}, [{20}, {21}], 1),  # Of these, the system tells nothing.
    ],
)
def test_shares_are_whole_cores_and_nodes(two_sockets, monkeypatch, allowed, expected, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    count = len(expected)
    assert [set(cores.share_of_cpus(i, count)) for i in range(count)] == list(map(set, expected))
    assert cores.threads_each(count) == threads


def test_a_child_keeps_to_its_share():
    child = Child("octavo.executor.worker", siblings=2, place=1)
    with child.socket:
        share = set(cores.share_of_cpus(1, 2))
        try:
            wait_until(lambda: os.sched_getaffinity(child._process.pid) == share)
        finally:
            child.end(patience=0)
