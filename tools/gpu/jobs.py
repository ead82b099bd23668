"""Runs commands side by side against a deadline, each in a process group of its own."""

import math
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).resolve().parents[2]
OVERRAN, NOT_STARTED = "ran out of time", "had no time to start"
_MOST_OUTPUT = 400_000  # Characters logged for a job: half from its start, half from its end.


class Job(NamedTuple):
    """A command that runs in the repository's root, with these variables added."""

    name: str
    command: Sequence[str | Path]
    env: dict[str, str] = {}  # noqa: RUF012
    most_seconds: float = math.inf


class Result(NamedTuple):
    """How a job ended."""

    name: str
    ending: str
    """Why the job failed. Empty for success."""
    output: str = ""


class _Running:
    def __init__(self, job: Job) -> None:
        self.job, self._start = job, time.monotonic()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            job.command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | job.env,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            preexec_fn=os.setpgrp,
        )

    @property
    def is_over(self) -> bool:
        overran = time.monotonic() - self._start > self.job.most_seconds
        return overran or self.process.poll() is not None

    def end(self, log: TextIO) -> Result:
        """End the job and all that it started, and add its output to the log."""
        status = self.process.poll()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A process may be stuck in the GPU's driver.
            self.process.wait(1)
        with self._output:
            self._output.seek(0)
            result = Result(self.job.name, _ending(status), self._output.read())
        text, half = result.output, _MOST_OUTPUT // 2
        if len(text) > _MOST_OUTPUT:
            text = f"{text[:half]}\n[cut]\n{text[-half:]}"
        ended = f"{result.ending or 'passed'} after {time.monotonic() - self._start:.0f} s"
        print(
            f"$ {shlex.join(map(str, self.job.command))}\n{text}== {ended}\n", file=log, flush=True
        )
        return result


def run_jobs(
    jobs: Iterable[Job], width: int, seconds: float, log: TextIO, stop_at_failure: bool = False
) -> list[Result]:
    """Run at most `width` jobs at once. There is a result for each, started or not."""
    deadline, waiting = time.monotonic() + seconds, list(jobs)
    running: list[_Running] = []
    results: list[Result] = []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < width:
                running.append(_Running(waiting.pop(0)))
            time.sleep(0.05)
            for each in [each for each in running if each.is_over]:
                running.remove(each)
                results.append(each.end(log))
                if stop_at_failure and results[-1].ending:
                    waiting.clear()
    finally:
        results += [each.end(log) for each in running]
    return results + [Result(job.name, NOT_STARTED) for job in waiting]


def _ending(status: int | None) -> str:
    if status is None:
        return OVERRAN
    if status < 0:
        return f"died of {signal.Signals(-status).name}"
    return f"exited with {status}" if status else ""
