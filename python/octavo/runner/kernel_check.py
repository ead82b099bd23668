"""Checking the GPU kernels that a model will use, and replacing those that are wrong."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch

from octavo import _C, ops
from octavo.core.system.disk_cache import CacheEntry
from octavo.layers.attention import PagedAttention
from octavo.layers.attention_backends import has_kernels
from octavo.layers.base import Layer
from octavo.layers.gated_streams import StreamNorm, ValueInjection
from octavo.layers.grouped_linear import GroupedLinear, LatentExpansion
from octavo.layers.hyper_connection import StreamGates
from octavo.layers.linear import Linear
from octavo.layers.lora import LoraLayer
from octavo.layers.moe import Experts
from octavo.layers.ngrams import NgramHash, NgramTable
from octavo.layers.norm import GatedNorm
from octavo.layers.pooling import PooledCache
from octavo.layers.recurrent import CausalConv, ChannelDeltaRule, DeltaRule, SelectiveScan
from octavo.layers.rows import RowAttention, RowStore
from octavo.layers.sparse import TopEntries
from octavo.layers.split_norm import QueryKeyNorm
from octavo.ops import prefill
from octavo.ops.checks import kernels
from octavo.ops.checks.compare import fault
from octavo.ops.checks.kernels import Fallback, Kernel
from octavo.ops.checks.trials import AttentionShape, Inputs
from octavo.ops.runtime import fallbacks, invariance
from octavo.ops.runtime.devices import gpu_capability
from octavo.ops.runtime.native import build_identity
from octavo.weights.repository import LoadError

_VERSION = 4  # Raise it when the trials change.
_ALWAYS = ["copy", "embed", "norm", "activate", "clamped_swiglu", "apply_gate", "copy_pages"]
_ALWAYS += ["penalize", "sample", "logprobs"]

_logger = logging.getLogger("octavo")


class KernelCheck:
    """The first-start check for one model on one device.

    Only passes are kept on disk, so a wrong kernel is found and named again at every start.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype, page_size: int
    ) -> None:
        self._device, self._dtype = device, dtype
        self._cache_dtype = None if cache_dtype == dtype else cache_dtype
        self._page_size = page_size

    def __call__(self, layers: Iterable[Layer]) -> bool:
        """Check the kernels of these loaded layers. True if they must be loaded again first."""
        used = [*map(kernels.plain, _ALWAYS), kernels.sandwich_norm()]
        used += [kernel for layer in layers for kernel in self._of(layer)]
        record = CacheEntry("kernel-checks", _VERSION, self._identity(), set[str])
        passed = record.read() or set()
        for name, kernel in {kernel.name: kernel for kernel in used}.items():
            if name in passed:
                continue
            if found := self._fault(kernel):
                if self._replace(kernel, found).repacks:
                    return True
            elif not fallbacks.in_use():  # Or what passed may have been a fallback.
                record.write(passed := passed | {name})
        return False

    def _of(self, layer: Layer) -> Iterator[Kernel]:
        match layer:
            case Linear():
                yield from kernels.linear(layer.packed)
            case PagedAttention() if has_kernels(layer.head_size):
                group = layer.heads // layer.kv_heads
                shape = AttentionShape(group, layer.head_size, self._page_size, self._cache_dtype)
                yield kernels.cache_writes(shape._replace(value_norm=layer.value_norm))
                if layer.backend.name == "native":
                    yield kernels.attention(
                        shape._replace(
                            causal=layer.causal,
                            window=bool(layer.window),
                            soft_cap=layer.soft_cap,
                            alibi=bool(layer.alibi_slopes),
                            sinks=layer.has_sinks,
                            spans=layer.bidirectional_spans,
                        )
                    )
                available = prefill.is_available(self._device, self._dtype, layer.head_size)
                if available and layer.takes_long_chunks:
                    yield kernels.long_chunks(shape._replace(sinks=layer.has_sinks))
            case RowStore():
                yield kernels.plain("rotate_rows")
            case GroupedLinear() | LatentExpansion() if invariance.required():
                yield kernels.grouped_linear()
            case RowAttention():
                sizes = layer.heads // layer.kv_heads, layer.width, layer.value_size
                yield kernels.attend_rows(*sizes, self._cache_dtype)
            case TopEntries():
                yield kernels.select_entries(layer.heads, layer.width, self._cache_dtype)
            case Experts():
                clamped = isinstance(layer.activation, ops.ClampedSwiGLU)
                yield from kernels.experts(layer.packed, clamped)
                if layer.is_divided:
                    yield kernels.plain("sum_experts")
            case PooledCache():
                yield kernels.plain("pool_groups")
            case CausalConv():
                yield kernels.plain("causal_conv")
            case NgramHash() | NgramTable() | ValueInjection():
                yield from map(kernels.plain, ("hash_ngrams", "gather_rows", "inject_value"))
            case StreamNorm():
                yield from map(kernels.plain, ("add_to_streams", "norm_streams", "gated_sum"))
            case QueryKeyNorm():
                yield from map(kernels.plain, ("mean_squares", "norm_by_squares"))
            case DeltaRule():
                yield kernels.scan("gated_delta_rule", layer.key_size, layer.value_size)
            case ChannelDeltaRule():
                yield kernels.kda(layer.key_size, layer.value_size, layer.lower_bound)
            case StreamGates():
                yield from map(kernels.plain, ("write_streams", "read_streams", "collapse_streams"))
            case SelectiveScan():
                yield kernels.scan("mamba2_scan", layer.key_size, layer.value_size)
            case GatedNorm():
                yield kernels.plain("gated_norm")
            case LoraLayer():
                yield kernels.adapters()

    def _fault(self, kernel: Kernel) -> str | None:
        trials = (partial(prepare, Inputs(self._device, self._dtype)) for prepare in kernel.trials)
        return next(filter(None, (fault(trial, self._dtype) for trial in trials)), None)

    def _replace(self, kernel: Kernel, found: str) -> Fallback:
        wrong = f"The kernel {kernel.name} is wrong on {self._device}: it {found}."
        for fallback in kernel.fallbacks:
            fallback.take()
            if fallback.repacks or not self._fault(kernel):  # What it repacks for is checked next.
                _logger.warning("%s Using %s instead. Please report this.", wrong, fallback.name)
                return fallback
        raise LoadError(
            f"{wrong} Nothing can take its place. Report the output of `octavo doctor` as a bug; "
            f"meanwhile, pass device='cpu'."
        )

    def _identity(self) -> list[object]:
        """The build, the card and its driver, the type, and which set of kernels runs."""
        kind = str(self._dtype), invariance.required()
        return [*code_identity(self._device), _serial(self._device), *kind]


def code_identity(device: torch.device) -> list[object]:
    """The build, torch, the kind of card and its driver."""
    build = *build_identity(), str(torch.__version__)
    card = gpu_capability(device), ops.gpu_processors(device), _C.gpu_driver(device.index or 0)
    return [build, card, _driver_release()]


def _serial(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def _driver_release() -> list[str]:
    """The runtime tells only which API the driver serves. Its module has the release."""
    files = (Path("/sys/module", module, "version") for module in ("nvidia", "amdgpu"))
    return [file.read_text() for file in files if file.exists()]
