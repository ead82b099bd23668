"""The limits that a container sets, as Linux's control groups state them, in v1 or v2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def cpu_quota(root: Path = ROOT) -> int | None:
    """How many threads can run without being throttled, if a quota limits that."""
    cores = []
    for folder, v2 in _groups("cpu", root):
        names = ["cpu.max"] if v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # Not mounted here, or its quota is "max".
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                cores.append(max(quota // period, 1))
    return min(cores, default=None)


def memory_headroom(root: Path = ROOT) -> Iterator[int]:
    """The bytes left in each group with a limit. Memory that can be reclaimed counts as free."""
    for folder, v2 in _groups("memory", root):
        limit, used = ("memory.max", "anon") if v2 else ("memory.limit_in_bytes", "total_rss")
        with suppress(OSError, ValueError):  # Not mounted here, or its limit is "max".
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield int((folder / limit).read_text()) - int(stats.get(used, 0))


def _groups(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of this process's group and of each ancestor, and whether that is v2."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        v2 = not controllers
        if v2 or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("" if v2 else controller)
            own = PurePosixPath(path.lstrip("/"))
            yield from ((mount / group, v2) for group in (own, *own.parents))
