"""The machinery of `tools/gpu-check`. `.ci/run` rehearses the whole of it."""

import inspect
import io
import re
import sys

import psutil
import pytest

from tools.gpu import compile_check, speed, summary
from tools.gpu.jobs import NOT_STARTED, OVERRAN, ROOT, Job, Result, run_jobs
from tools.gpu.stages import SPEED_GROUPS, gpu_test_files
from tools.gpu.workloads import WORKLOADS

CRASHING = """
import os, pytest
def test_fine(): pass
@pytest.mark.parametrize("n", ["a b", "c"])
def test_wrong(n): assert n == "", "off by one"
def test_illegal_address(): os.abort()
"""


def shell(name, script):
    return Job(name, ["sh", "-c", script])


def test_an_overrun_ends_the_whole_group_and_costs_no_other_job():
    jobs = [shell("hangs", "sleep 99 & echo $!; wait"), shell("fails", "exit 3")]
    jobs += [shell("passes", "echo done"), shell("also hangs", "sleep 99"), shell("late", "true")]
    log = io.StringIO()
    results = {result.name: result for result in run_jobs(jobs, 2, 2, log)}
    assert {name: result.ending for name, result in results.items()} == {
        "fails": "exited with 3",
        "passes": "",
        "hangs": "ran out of time",
        "also hangs": "ran out of time",
        "late": "had no time to start",
    }
    grandchild = int(results["hangs"].output)
    alive = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}
    assert grandchild not in alive and "done\n== passed" in log.getvalue()


def test_the_summary_names_what_failed_and_where_a_process_died(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_kernels.py").write_text(CRASHING)
    run = f"cd {tmp_path} && exec {sys.executable} -m pytest -v --tb=short"
    jobs = [shell("dies", run), shell("ends", f"{run} -k wrong")]
    jobs = [job._replace(env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}) for job in jobs]
    text = summary.render([summary.Outcome("ops", 1, run_jobs(jobs, 1, 60, io.StringIO()))], False)
    assert "FAILED     1 s  0 of 2 jobs, 1 tests passed, 4 tests failed" in text
    assert "dies died of SIGABRT: wrong x2, illegal_address\n" in text
    assert "ends exited with 1: wrong x2\n    AssertionError: off by one\n" in text


def test_a_job_with_a_limit_of_its_own_leaves_time_for_the_next():
    jobs = [shell("hangs", "sleep 99")._replace(most_seconds=0.1), shell("passes", "true")]
    assert [each.ending for each in run_jobs(jobs, 1, 60, io.StringIO())] == [OVERRAN, ""]


def test_the_sanitizer_may_lack_time_but_not_find_a_fault():
    def outcome(*results):
        return summary.Outcome("sanitizer", 1, list(results), may_stay_unfinished=True)

    unfinished = outcome(Result("a", OVERRAN), Result("b", NOT_STARTED))
    assert unfinished.passed and "partial" in summary.render([unfinished], False)
    assert not outcome(Result("a", OVERRAN, "========= Invalid __global__ read")).passed


def test_the_summary_fits_its_limit_however_much_fails():
    names = [name for group in WORKLOADS.values() for name in group]
    table = "".join(f"{summary.ROW}{name} {'x' * 999}\n" for name in [*names, *"abcdefgh"])
    failures = [Result(f"file {i}", "exited with 1", table + "E   " + "y" * 999) for i in range(99)]
    text = summary.render([summary.Outcome(stage, 1, failures) for stage in "abcde"], True)
    assert len(text) < 10_000 and "more, which the logs name" in text


def test_no_gpu_test_and_no_workload_is_left_out():
    chosen = {ROOT / file for of_ops in (True, False) for file in gpu_test_files(of_ops)}
    users = {f for f in ROOT.glob("tests/**/test_*.py") if "GPU_BACKENDS[" in f.read_text()}
    assert {file.name for file in users - chosen} == {"test_gpu_check.py", "test_gpu_text.py"}
    assert set(WORKLOADS) < set(SPEED_GROUPS)


def test_the_targets_that_the_manual_names_are_timed_first():
    manual = (ROOT / "docs/guide/hardware.md").read_text().partition("### Targets")[2]
    named = set(re.findall(r"`([^`]+)` \|$", manual, re.M))
    of_the_model = {name for name in named if f'"  {name}' in inspect.getsource(speed.llama)}
    assert len(named) == 5 and named == of_the_model | set(WORKLOADS["targets"])
    assert SPEED_GROUPS[:2] == ["targets", "llama"]


def test_a_kernel_that_the_gpu_lacks_keeps_its_row(capsys):
    assert not speed.kernel("absent", lambda _: None, None)
    assert re.match(r"\| absent +no such kernel", capsys.readouterr().out)


@pytest.mark.parametrize(("place", "in_loop"), [(0, False), (2, True), (5, False)])
def test_a_spill_counts_only_in_the_innermost_loop_of_products(place, in_loop):
    code = ["NOP", "QGMMA.64x128x32 R24", "NOP", "QGMMA.64x128x32 R24", "@P0 BRA 0x20", "NOP"]
    code += ["@P1 BRA 0x0", "EXIT", "BRA 0x30"]
    code[place] = "STL [R1], R2"
    function = "".join(
        f"  /*{16 * i:04x}*/   {line} ;  /* 0x00 */\n" for i, line in enumerate(code)
    )
    assert compile_check.spills(function, False) == "keeps values in local memory"
    assert compile_check.spills(function, True) == ("spills in its main loop" if in_loop else None)
