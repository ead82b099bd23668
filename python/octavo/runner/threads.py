"""How many threads the kernels use, and where they run."""

import os

import torch

from octavo.core.system import cgroups, cores
from octavo.ops.runtime.native import _C


def follow_cpu_quota() -> None:
    """Shrink torch's pool to a container's quota, unless `OMP_NUM_THREADS` has set its size.

    A quota leaves every core of the host in sight, and torch starts a thread for each. They would
    spend the quota spinning at barriers, and then all be stopped for the rest of its period.
    """
    quota = cgroups.cpu_quota()
    if quota and quota < torch.get_num_threads() and not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(quota)


def spread_over_nodes() -> None:
    """Deal the kernels' threads, and the weights that are packed from now on, to the NUMA nodes.

    With fewer threads than nodes, both are left to the system.
    """
    nodes = cores.cpus_by_node()
    _C.numa.set_nodes(nodes if len(nodes) <= torch.get_num_threads() else [])
