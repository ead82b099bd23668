"""The one screen that ends a run: the speeds, each stage's verdict, and what failed."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tools.gpu.jobs import NOT_STARTED, OVERRAN, Result

ROW = "| "
"""Begins each line of the speed table, in the output of a job."""
WIDTH = 118
_MOST_ROWS, _MOST_FAILURE_LINES = 64, 24
_LEGEND = (
    "A row of products or adapters is a block's four. torch: bfloat16 weights, no adapter, "
    "unscaled int8, a sort for top-p."
)

_TEST = re.compile(r"^tests/\S+?::(\w+)(?:\[.*?\])? ?(PASSED|FAILED|ERROR|SKIPPED)?", re.M)
_FINDING = re.compile(r"^=+ (Invalid|Error: Race)| FAILED\b", re.M)
_CAUSE = re.compile(
    r"^(?:(?:FAILED|ERROR) tests/.*? - |E {3}|=+ (?=Invalid|Error: Race))(.+)", re.M
)


class Outcome(NamedTuple):
    """A stage's time, and the results of its jobs."""

    stage: str
    seconds: float
    results: list[Result]
    may_stay_unfinished: bool = False

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.ending and not self._excuses(result)]

    @property
    def passed(self) -> bool:
        return not self.failures

    def _excuses(self, result: Result) -> bool:
        """Whether a job found nothing, but lacked the time, or a GPU that the sanitizer takes."""
        if not self.may_stay_unfinished:
            return False
        stopped = result.ending in (OVERRAN, NOT_STARTED) and not _FINDING.search(result.output)
        return stopped or "Device not supported" in result.output


def render(outcomes: list[Outcome], rehearsal: bool) -> str:
    output = [line for each in outcomes for r in each.results for line in r.output.splitlines()]
    lines = [line for line in output if line.startswith("using ")][:1]
    lines += ["A rehearsal: the figures mean nothing."] * rehearsal
    rows = list(dict.fromkeys(line.removeprefix(ROW) for line in output if line.startswith(ROW)))
    if (hidden := len(rows) - _MOST_ROWS) > 0:  # The groups that have the targets come first.
        rows[_MOST_ROWS:] = [f"and {hidden} more rows, which speed.log has"]
    lines += rows
    lines += [_LEGEND] * any(line.startswith(f"{ROW}FP8") for line in output)
    lines += ["", *map(_verdict, outcomes)]
    failures = [line for outcome in outcomes for line in _failures(outcome)]
    if len(failures) > _MOST_FAILURE_LINES:  # Every job's name matters more than its cause.
        failures[2:] = [line for line in failures[2:] if not line.startswith(" ")]
    if (hidden := len(failures) - _MOST_FAILURE_LINES) > 0:
        failures[_MOST_FAILURE_LINES:] = [f"and {hidden} more, which the logs name"]
    lines += ["", *failures] if failures else []
    return "".join(f"{line[:WIDTH].rstrip()}\n" for line in lines)


def _verdict(outcome: Outcome) -> str:
    tests = Counter(status for r in outcome.results for _, status in _TEST.findall(r.output))
    counts = [f"{sum(not r.ending for r in outcome.results)} of {len(outcome.results)} jobs"]
    counts += [f"{count} tests {status.lower()}" for status, count in tests.items() if status]
    word = "skipped" if not outcome.results else "passed" if outcome.passed else "FAILED"
    if outcome.passed and any(result.ending for result in outcome.results):
        word, counts = "partial", [*counts, "no fault so far; run this stage alone for the rest"]
    return f"{outcome.stage:10}{word:8}{outcome.seconds:4.0f} s  {', '.join(counts)}"


def _failures(outcome: Outcome) -> Iterator[str]:
    unstarted = [r.name for r in outcome.failures if r.ending == NOT_STARTED]
    for result in outcome.failures:
        if result.name in unstarted:
            continue
        # A test with no status is the one that was running when the process ended.
        tests = _TEST.findall(result.output)
        names = Counter(name for name, status in tests if status not in ("PASSED", "SKIPPED"))
        listed = ", ".join(name + f" x{count}" * (count > 1) for name, count in names.items())
        yield f"{_short(result.name)} {result.ending}{': ' * bool(listed)}{_short(listed)}"
        causes = _CAUSE.findall(result.output) or result.output.strip().splitlines()[-1:]
        yield from (f"    {cause}" for cause in causes[:1])
    if unstarted:
        yield f"{outcome.stage} had no time for {_short(', '.join(unstarted))}"


def _short(names: str) -> str:
    return re.sub(r"\btests?[/_]|\.py\b", "", names)
