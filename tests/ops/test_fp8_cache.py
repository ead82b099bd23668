from dataclasses import replace

import pytest
import torch

from octavo import ops
from tests.ops.harness import compare, ints, random_cache

pytestmark = pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])


def test_rounds_as_torch_does_and_saturates(backend, stored):
    # Every float16, so every tie, subnormal and overflow of either type.
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).nan_to_num().view(-1, 2, 128)
    cache = ops.KVCache.allocate(16, 2, 16, 128, stored)
    cache = replace(cache, scales=torch.tensor([[1, 0.5], [4, 1]]))
    compare(backend, "rotate_and_cache", None, x, x, cache=cache, slots=ints(range(256)))


@pytest.mark.parametrize("scaled", [False, True])
def test_attention(backend, dtype, stored, scaled):
    cache = random_cache(24, 2, 16, 64, stored)
    if scaled:
        cache = replace(cache, scales=torch.tensor([[0.3, 1.2], [0.7, 0.02]]))
    query, pages = torch.randn(21, 6, 64).to(dtype), torch.randperm(24).int().expand(2, -1)
    sequences = pages.contiguous(), ints([0, 1, 21]), ints([300, 45])
    compare(backend, "attention", query, cache, *sequences, scale=0.125)


@pytest.mark.parametrize(
    ("head_size", "queries"), [(16, 1), (80, 40), (80, 3), (128, 40), (128, 9), (144, 1), (256, 2)]
)
def test_head_sizes_and_tall_sequences_on_a_gpu(gpu, stored, head_size, queries):
    cache = replace(random_cache(5, 1, 16, head_size, stored), scales=torch.tensor([[0.3], [1.7]]))
    query = torch.randn(queries, 2, head_size).bfloat16()
    sequences = ints([[3, 0, 4, 1, 2]]), ints([0, queries]), ints([71])
    compare(gpu, "attention", query, cache, *sequences, scale=0.1, soft_cap=5.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_decoding_widens_every_code_exactly(gpu, stored, dtype):
    codes = torch.arange(256).byte().view(stored).float().nan_to_num(0, 0, 0)
    cache = ops.KVCache.allocate(1, 1, 16, 256, stored)
    cache.values[0, 0, 0] = codes.to(stored)
    query, sequences = torch.ones(1, 1, 256, dtype=dtype), (ints([[0]]), ints([0, 1]), ints([1]))
    out = compare(gpu, "attention", query, cache, *sequences, scale=1.0)
    assert torch.equal(out.flatten().float().cpu(), codes)
