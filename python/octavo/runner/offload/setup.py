"""A rank's tiers, as the options describe them."""

from pathlib import Path

import torch
from torch import Tensor

from octavo import ops
from octavo.core.options import EngineOptions
from octavo.core.step import Limits
from octavo.core.transfers import STATE, Offloading
from octavo.runner.memory.host import describe_bytes, free_host_memory
from octavo.runner.model_instance import ModelInstance
from octavo.runner.offload.copiers import BATCH_BYTES, Copier, GpuCopier
from octavo.runner.offload.folder import Folder
from octavo.runner.offload.identity import cache_identity
from octavo.runner.offload.tiers import Tiers
from octavo.weights.identity import digest_of_files
from octavo.weights.repository import LoadError

_GIB = 1 << 30


class Offload:
    """The tiers below one model's cache. Make it before the weights load: it checks the options.

    `instances` are the model, and a draft head if its entries lie in the same pages.
    """

    def __init__(
        self,
        instances: list[ModelInstance],
        options: EngineOptions,
        device: torch.device,
        rank: int,
    ) -> None:
        self._instances, self._options, self._device = instances, options, device
        self._has_disk = options.offload.kv_offloading_dir is not None
        self.tiers = Tiers(rank, device, _host_budget(options, device), _folder(options))
        self.weights_identity = ""
        """Tells these weights from all others. Change it with them, and then call `attach`."""

    @staticmethod
    def is_wanted(options: EngineOptions, device: torch.device) -> bool:
        """On a CPU the KV cache is host memory already, and a larger one beats a second."""
        size, folder = options.offload.kv_offloading_size, options.offload.kv_offloading_dir
        by_default = size is None and ops.is_gpu(device) and options.cache.enable_prefix_caching
        in_lockstep = options.parallel.is_external and options.parallel.world_size > 1
        return bool(size or folder or by_default) and not in_lockstep

    def identify_weights(self) -> None:
        """Take the identity of the files that were loaded last. Only a disk outlives them."""
        if self._has_disk and self._options.model.load_format != "dummy":
            if not all(each.weight_files for each in self._instances):
                raise LoadError("these weights cannot be identified; leave kv_offloading_dir out")
            files = dict.fromkeys(file for each in self._instances for file in each.weight_files)
            self.weights_identity = digest_of_files(files)

    def attach(self, limits: Limits) -> Offloading:
        """Serve the model's cache as it is now allocated."""
        instances, device = self._instances, self._device
        pieces = {
            group: [piece for each in instances for piece in each.storage.pieces[group]]
            for group in range(len(limits.token_groups))
        }
        pieces[STATE] = instances[0].states.pieces
        staging = self._staging_bytes(limits)
        copier = GpuCopier(pieces, device, staging) if ops.is_gpu(device) else Copier(pieces)
        identity = self.weights_identity
        if self._has_disk:
            identity = cache_identity(self.weights_identity, instances, self._options, device)
        self.tiers.attach(copier, identity)
        return Offloading(identity, copier.entry_bytes, self._has_disk)

    def profile_run(self, limits: Limits) -> Tensor:
        """A tensor as large as the copies' use of a GPU's memory."""
        slot_bytes = self._instances[0].states.slot_bytes
        size = self._staging_bytes(limits) + 4 * max(BATCH_BYTES, slot_bytes)
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _staging_bytes(self, limits: Limits) -> int:
        """As much as one step can evict, up to a bound."""
        pages = limits.pages_for(limits.max_step_tokens) * len(limits.token_groups)
        page_bytes = sum(each.storage.page_bytes for each in self._instances)
        return min(pages * page_bytes, _GIB) + BATCH_BYTES


def _host_budget(options: EngineOptions, device: torch.device) -> int:
    size, parallel, free = options.offload.kv_offloading_size, options.parallel, free_host_memory()
    if size is None:
        return free // 4 // parallel.all_ranks if ops.is_gpu(device) else 0
    if (budget := int(size * _GIB) // parallel.world_size) > free:
        raise LoadError(
            f"kv_offloading_size={size:g} asks for {describe_bytes(budget)} of host memory for "
            f"each rank, and {describe_bytes(free)} is free; lower it"
        )
    return budget


def _folder(options: EngineOptions) -> Folder | None:
    if (name := options.offload.kv_offloading_dir) is None:
        return None
    budget = int(options.offload.kv_offloading_disk_size * _GIB)
    try:
        return Folder(Path(name).expanduser().absolute(), budget)
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise LoadError(f"cannot use kv_offloading_dir={name}: {cause}; name another") from None
