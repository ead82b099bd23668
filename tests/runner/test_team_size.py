"""The number of threads follows the cores that other work leaves, on a simulated machine."""

import ctypes
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
SOURCE = """
#include "cpu/team_size.cpp"
static octavo::cpu::TeamSize team;
extern "C" int choose(int limit, double now) { return team.choose(limit, now); }
extern "C" void observe(double wall, double working, double delayed, double now) {
  team.observe({wall, working, delayed}, now);
}
"""
STEP = 0.01


class Machine:
    def __init__(self, library):
        self._library, self.now = library, 0.0

    def run(self, seconds, limit, cores_at_work, step=STEP):
        """The team's size in each step. `cores_at_work(size)` also gives the cores it lacks."""
        sizes = []
        for _ in range(round(seconds / step)):
            sizes.append(self._library.choose(limit, ctypes.c_double(self.now)))
            self.now += step
            usage = step, *(cores * step for cores in cores_at_work(sizes[-1])), self.now
            self._library.observe(*map(ctypes.c_double, usage))
        return sizes


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("team") / "team.so"
    flags = "-std=c++17", "-shared", "-fPIC", f"-I{CSRC}", "-xc++", "-", "-o", path
    subprocess.run(["c++", *flags], input=SOURCE, text=True, check=True)
    return Machine(ctypes.CDLL(path))


@pytest.fixture
def machine(built):
    built.now += 60  # Long enough to forget the last test.
    return built


def with_free(cores):
    """A team that is too large spends two thirds of its time waiting for threads with no core."""
    return lambda size: (0.9 * size, 0) if size <= cores else (0.3 * cores, size - cores)


@pytest.mark.parametrize(("limit", "free"), [(2, 1), (8, 7), (64, 40)])
def test_it_shrinks_to_the_free_cores_and_grows_back(machine, limit, free):
    assert set(machine.run(2, limit, with_free(limit))) == {limit}
    sizes = machine.run(20, limit, with_free(free))
    assert free in sizes[: round(1 / STEP)] and sizes.count(free) > 0.9 * len(sizes)
    assert set(machine.run(4, limit, with_free(limit))[200:]) == {limit}


def test_it_starts_afresh_after_a_rest(machine):
    assert machine.run(0.3, 8, with_free(2))[-1] == 2
    machine.now += 2
    assert machine.run(STEP, 8, with_free(8)) == [8]


def test_delays_that_fewer_threads_would_not_cure_cost_few_threads(machine):
    sizes = machine.run(20, 64, lambda size: (0.6 * size, 0.02 * size))
    assert min(sizes) > 60 and sizes.count(64) > 0.9 * len(sizes)


def test_the_wakeups_of_short_regions_do_not_count(machine):
    assert set(machine.run(0.5, 8, with_free(2), step=1e-4)) == {8}


def test_two_threads_that_start_on_one_core_both_stay(machine):
    assert set(machine.run(0.5, 2, lambda size: (0.99, 1))) == {2}
