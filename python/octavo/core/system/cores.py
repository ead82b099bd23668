"""This process's cores: where they lie, and dividing them among children."""

import os
from collections import defaultdict
from pathlib import Path

from octavo.core.system import cgroups

_CPUS = Path("/sys/devices/system/cpu")


def threads_each(count: int) -> int:
    """How many threads each of `count` processes should run: one a core, within a quota."""
    cores = len(_cores())
    return max(min(cores, cgroups.cpu_quota() or cores) // count, 1)


def share_of_cpus(index: int, count: int) -> list[int]:
    """The CPUs for one of `count` processes: whole cores, as near each other as can be.

    So each gets whole NUMA nodes where those divide evenly. With too few cores, each gets all.
    """
    cores = _cores()
    if len(cores) >= count:
        cores = cores[len(cores) * index // count : len(cores) * (index + 1) // count]
    return [cpu for core in cores for cpu in core]


def cpus_by_node() -> list[list[int]]:
    """The CPUs that this process may use, for each NUMA node that has any."""
    nodes = defaultdict(list)
    for cpu in sorted(os.sched_getaffinity(0)):
        nodes[_node_of(cpu)].append(cpu)
    return list(nodes.values())


def _cores() -> list[list[int]]:
    """The CPUs that this process may use, by core, in order of NUMA node and then of L3 cache."""
    cores = defaultdict(list)
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = _CPUS / f"cpu{cpu}"
        cache = _first_cpu(folder / "cache/index3/shared_cpu_list", 0)
        core = _first_cpu(folder / "topology/thread_siblings_list", cpu)
        cores[_node_of(cpu), cache, core].append(cpu)
    return [cores[place] for place in sorted(cores)]


def _node_of(cpu: int) -> int:
    return next((int(each.name[4:]) for each in _CPUS.glob(f"cpu{cpu}/node[0-9]*")), 0)


def _first_cpu(listing: Path, default: int) -> int:
    """The first of a list such as `0-3,8-11`. A sandbox may hide the file."""
    try:
        return int(listing.read_text().replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return default
