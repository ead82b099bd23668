"""`octavo bench`: measuring speed, offline or against a server."""

from dataclasses import dataclass

from octavo.cli.bench.offline import Latency, Throughput
from octavo.cli.bench.serve import Serve


@dataclass(frozen=True)
class Bench:
    """Measure speed."""

    benchmark: Latency | Throughput | Serve

    def run(self) -> None:
        self.benchmark.run()
