"""How much host memory this process may still use."""

from pathlib import Path

import psutil

from octavo.core.system import cgroups


def free_host_memory(root: Path = cgroups.ROOT) -> int:
    """The least of what the machine has free and what each enclosing control group has left."""
    return max(min([psutil.virtual_memory().available, *cgroups.memory_headroom(root)]), 0)


def describe_bytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"
