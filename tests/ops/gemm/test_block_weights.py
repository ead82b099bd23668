"""Block weights, against the `gguf` package's own reading of their bytes."""

import gguf
import pytest
import torch

from octavo import ops
from tests.ops import weights

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def e2m1(codes):
    return E2M1[torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()]


@pytest.mark.parametrize("type", ops.BLOCK_TYPES)
def test_blocks_dequantize_as_gguf_does(type):
    kind = gguf.GGMLQuantizationType[type]
    assert ops.BLOCK_TYPES[type] == gguf.GGML_QUANT_SIZES[kind]
    data = weights.block_bytes(type, 19, 768)
    expected = torch.from_numpy(gguf.quants.dequantize(data.numpy(), kind))
    assert torch.equal(ops.BlockWeight.from_gguf(data, type).dequantize(), expected)


def test_mxfp4_from_a_checkpoint():
    codes = torch.randint(256, (5, 48), dtype=torch.uint8)
    exponents = torch.randint(110, 140, (5, 3), dtype=torch.uint8)
    expected = e2m1(codes) * (exponents - 127.0).exp2().repeat_interleave(32, 1)
    assert torch.equal(ops.BlockWeight.from_mxfp4(codes, exponents).dequantize(), expected)


@pytest.mark.parametrize("k", [16, 64, 176])
def test_nvfp4_parts_keep_their_own_global_scales(k):
    codes = torch.randint(256, (6, k // 2), dtype=torch.uint8)
    scales = torch.randint(0x7F, (6, k // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
    parts = [ops.BlockWeight.from_nvfp4(codes, scales, factor) for factor in (0.3, 7.0)]
    plain = e2m1(codes) * scales.float().repeat_interleave(16, 1)
    assert torch.equal(ops.concatenate(parts).dequantize(), torch.cat([plain * 0.3, plain * 7.0]))


@pytest.mark.parametrize("type", ["Q4_K", "Q8_0"])
def test_any_rows_and_columns_can_be_taken(type):
    weight = weights.blocks(type, 12, 1024)
    whole, rows = weight.dequantize(), torch.randperm(12)
    assert torch.equal(weight[rows].dequantize(), whole[rows])
    assert weight.columns(256, 768).taken is None
    assert torch.equal(weight.columns(300, 900).columns(5, 250).dequantize(), whole[:, 305:550])
    columns = torch.cat([torch.arange(896, 1024), torch.arange(128)])
    assert weight.take_columns(columns).depth <= 512
    assert torch.equal(weight.take_columns(columns).dequantize(), whole[:, columns])


def test_malformed_blocks_are_refused():
    data = torch.zeros(2, 32, dtype=torch.uint8)
    with pytest.raises(ValueError, match="Q9_0 is not one of the block types"):
        ops.BlockWeight.from_gguf(data, "Q9_0")
    with pytest.raises(ValueError, match="a multiple of 34"):
        ops.BlockWeight.from_gguf(data, "Q8_0")
    with pytest.raises(ValueError, match="K / 32"):
        ops.BlockWeight.from_mxfp4(data, data[:, :3])
    with pytest.raises(ValueError, match="negative"):
        ops.BlockWeight.from_nvfp4(data, (-torch.ones(2, 4)).to(torch.float8_e4m3fn), 1.0)
