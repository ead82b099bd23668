"""How much host memory this process may still use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

# By controller, as /proc/self/cgroup names it: its folder, its limit and its statistic of the
# memory that cannot be reclaimed. The first is cgroup v2.
_CONTROLLERS = {
    "": ("", "memory.max", "anon"),
    "memory": ("memory", "memory.limit_in_bytes", "total_rss"),
}


def free_host_memory(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what each enclosing control group has left."""
    return max(min([psutil.virtual_memory().available, *_cgroup_headroom(root)]), 0)


def describe_bytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"


def _cgroup_headroom(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CONTROLLERS:
            continue
        mount, limit, used = _CONTROLLERS[controller]
        own = PurePosixPath(path.lstrip("/"))
        for group in own, *own.parents:
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # Not mounted here, or its limit is "max".
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(stats.get(used, 0))
