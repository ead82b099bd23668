"""How many threads the kernels use."""

import os

import torch

from octavo.core.system import cgroups


def follow_cpu_quota() -> None:
    """Shrink torch's pool to a container's quota, unless `OMP_NUM_THREADS` has set its size.

    A quota leaves every core of the host in sight, and torch starts a thread for each. They would
    spend the quota spinning at barriers, and then all be stopped for the rest of its period.
    """
    quota = cgroups.cpu_quota()
    if quota and quota < torch.get_num_threads() and not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(quota)
