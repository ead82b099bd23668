"""One harness for every backend: run an op and its reference on the same inputs, and compare."""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from octavo import ops
from octavo.ops import reference
from tests import emulator

FLOATS = [torch.float32, torch.bfloat16, torch.float16]

# Relative and absolute. For the 16-bit types, two units in the last place of a value near 1.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}

BFLOAT_LEVELS = "avx512_bf16", "amx", "neon_bf16"
"""Those that multiply in bfloat16, where a layer allows it."""


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Cpu:
    level: str
    device = "cpu"

    def __str__(self):
        return self.level

    @contextmanager
    def selected(self):
        before = ops.cpu_level()
        ops.set_cpu_level(self.level)
        try:
            yield self
        finally:
            ops.set_cpu_level(before)

    def supports(self, dtype):
        return True

    def call(self, op, *args, **kwargs):
        return op(*args, **kwargs)


@dataclass(frozen=True)
class Gpu:
    """A real GPU. A kernel that ignored torch's stream, or waited, would fail the later modes."""

    mode: str  # default, side-stream or graph
    device = "cuda"

    def __str__(self):
        return f"gpu-{self.mode}"

    @contextmanager
    def selected(self):
        yield self

    def supports(self, dtype):
        return True

    def call(self, op, *args, **kwargs):
        torch.cuda.synchronize()
        if self.mode == "graph":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = op(*args, **kwargs)
            graph.replay()
        else:
            with torch.cuda.stream(torch.cuda.Stream() if self.mode == "side-stream" else None):
                result = op(*args, **kwargs)
        torch.cuda.synchronize()
        return result


CPU_BACKENDS = [Cpu(level) for level in ops.cpu_levels()]
EMULATED = ops.build_backend() == "cpu" or not torch.cuda.is_available()
GPU_BACKENDS = [Gpu("default"), Gpu("side-stream"), Gpu("graph")]
if EMULATED:
    GPU_BACKENDS = [emulator.SM_89, emulator.GFX90A]
BACKENDS = CPU_BACKENDS + GPU_BACKENDS


def strided(*shape, dtype=torch.float32, pad=8):
    """Random values whose rows are not next to each other."""
    return torch.randn(*shape[:-1], shape[-1] + 2 * pad).to(dtype)[..., pad : pad + shape[-1]]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_cache(pages, kv_heads, page_size, head_size, dtype):
    cache = ops.KVCache.allocate(pages, kv_heads, page_size, head_size, dtype)
    cache.keys.copy_(torch.randn(cache.keys.shape))
    cache.values.copy_(torch.randn(cache.values.shape))
    return cache


def moved(value, device):
    """A copy on `device`. Tensors keep their strides and offsets; caches take the device's."""
    if isinstance(value, torch.Tensor):
        storage = value.as_strided([value.untyped_storage().nbytes() // value.itemsize], [1], 0)
        copy = storage.to(device, copy=True)
        return copy.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, ops.KVCache):
        cache = ops.KVCache.allocate(*value.keys.shape, value.keys.dtype, device)
        cache.keys.copy_(value.keys)
        cache.values.copy_(value.values)
        return replace(cache, scales=moved(value.scales, device))
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(moved(item, device) for item in value)
    return value


def assert_close(actual, expected):
    if isinstance(expected, torch.Tensor):
        tolerance = TOLERANCE.get(expected.dtype, 0)
        torch.testing.assert_close(
            actual.cpu(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
        )
    elif isinstance(expected, ops.KVCache):
        assert_close((actual.keys, actual.values), (expected.keys, expected.values))
    elif isinstance(expected, dict):
        assert_close(tuple(actual.values()), tuple(expected.values()))
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)


def compare(backend, name, *args, **kwargs):
    """Check op `name`: its result, and every argument afterwards, written to or not."""
    ours, theirs = moved((args, kwargs), backend.device), moved((args, kwargs), "cpu")
    result = backend.call(getattr(ops, name), *ours[0], **ours[1])
    assert_close(result, getattr(reference, name)(*theirs[0], **theirs[1]))
    assert_close(ours, theirs)
    return result
