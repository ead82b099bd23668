"""How much of a GPU's memory the KV cache may take."""

import torch

from octavo.runner.memory.host import describe_bytes
from octavo.weights.repository import LoadError

# For what a profile run does not show: graphs, kernels that load later, fragmentation.
_RESERVE = 512 << 20


def free_and_total(device: torch.device) -> tuple[int, int]:
    """Bytes by the driver's count: torch's cached blocks and cuBLAS's workspaces are not free."""
    torch.cuda.synchronize(device)
    return torch.cuda.mem_get_info(device)


class GpuBudget:
    """The memory that `gpu_memory_utilization` allows. Make it before the weights load, so that
    other programs' memory is not counted as ours.
    """

    def __init__(self, device: torch.device, utilization: float) -> None:
        self._device = device
        self._utilization = utilization
        torch.cuda.empty_cache()
        self.free_at_start, self.total = free_and_total(device)

    def left(self) -> tuple[int, int]:
        """The free bytes, and how many the cache may take. Ask while torch holds a step's peak."""
        free, _ = free_and_total(self._device)
        used = self.free_at_start - free
        allowed = int(self.total * self._utilization)
        if used + _RESERVE >= allowed:
            raise LoadError(
                f"weights and activations take {describe_bytes(used + _RESERVE)}, and "
                f"gpu_memory_utilization={self._utilization} allows {describe_bytes(allowed)}; "
                f"raise it, or lower max_num_batched_tokens or max_num_seqs"
            )
        return free, max(min(allowed - used, free) - _RESERVE, 0)
