"""`octavo doctor`: what is installed, whether its kernels are right here, and what to do if not."""

import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from octavo.cli.doctor import software
from octavo.cli.doctor.findings import Fact, Finding, Problem
from octavo.cli.terminal import show
from octavo.core.options import option


@dataclass(frozen=True, kw_only=True)
class Doctor:
    """Describe this installation and machine, check every kernel, and say what to mend."""

    device: str = option("auto", "Where to check kernels: cpu, cuda:N, or auto for every device.")

    def run(self) -> None:
        problems = []
        for finding in self._examine():
            if isinstance(finding, Fact):
                show(f"{finding.label:<16}{finding.text}")
            else:
                problems.append(finding)
        show()
        for problem in problems:
            show(f"{'Problem' if problem.serious else 'Advice'}: {problem.cause}")
            show(textwrap.indent(problem.cure, "  "))
        if any(problem.serious for problem in problems):
            sys.exit(1)
        show("No problems found.")

    def _examine(self) -> Iterator[Finding]:
        yield from software.versions()
        failure: Problem | None = software.load_failure()
        if failure:
            yield failure
            return
        from octavo.cli.doctor import kernels, machine

        yield from machine.build()
        yield from machine.host()
        yield from machine.gpus()
        for device in machine.devices(self.device):
            yield from kernels.check(device)
