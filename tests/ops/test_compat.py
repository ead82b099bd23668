"""The ops in vLLM's order, against plain torch."""

import pytest
import torch
import torch.nn.functional as F

from octavo import ops
from tests.ops.harness import assert_close, moved, strided

FP8 = torch.float8_e4m3fn


def rms(x, weight):
    return F.rms_norm(x.double(), weight.shape, weight.double(), 1e-5).to(x.dtype)


def test_rms_norm_between_tensors_that_do_not_flatten(backend, dtype):
    x, out = (strided(3, 64, dtype=dtype).unflatten(1, (2, 32)) for _ in range(2))
    weight = torch.randn(32).to(dtype)
    arguments = moved((out, x, weight, 1e-5), backend.device)
    backend.call(ops.rms_norm, *arguments)
    assert_close(arguments[:2], (rms(x, weight), x))


def test_fused_add_rms_norm(backend, dtype):
    (x, residual), weight = torch.randn(2, 2, 3, 40).to(dtype), torch.randn(40).to(dtype)
    arguments = moved((x, residual, weight, 1e-5), backend.device)
    backend.call(ops.fused_add_rms_norm, *arguments)
    assert_close(arguments[:2], (rms(x + residual, weight), x + residual))


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_activation_and_mul(backend, dtype, name):
    x = torch.randn(2, 3, 80).to(dtype)
    gate, up = x.double().chunk(2, -1)
    approximate = "tanh" if name == "gelu_tanh" else "none"
    expected = up * (F.silu(gate) if name == "silu" else F.gelu(gate, approximate=approximate))
    out = torch.zeros(2, 3, 40, dtype=dtype, device=backend.device)
    backend.call(getattr(ops, f"{name}_and_mul"), out, x.to(backend.device))
    assert_close(out, expected.to(dtype))


@pytest.mark.parametrize(("is_neox", "with_key"), [(True, True), (False, False)])
def test_rotary_embedding_within_a_fused_projection(backend, dtype, is_neox, with_key):
    positions, angles = torch.tensor([[0, 5, 2], [7, 7, 1]]), torch.randn(8, 8)
    table = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
    qkv = torch.randn(2, 3, 4 * 32).to(dtype)
    expected = qkv.double().unflatten(2, (4, 32))
    turning = expected[:, :, : 2 + with_key, :16]
    a, b = turning.chunk(2, -1) if is_neox else (turning[..., ::2], turning[..., 1::2])
    cos, sin = table[positions].double()[:, :, None].chunk(2, -1)
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin

    positions, qkv, table = moved((positions, qkv, table), backend.device)
    query, key, _ = qkv.split([64, 32, 32], -1)
    key = key.unflatten(2, (1, 32)) if with_key else None
    backend.call(ops.rotary_embedding, positions, query, key, 32, table, is_neox)
    assert_close(qkv, expected.flatten(2).to(dtype))


@pytest.mark.parametrize("width", [64, 20])
def test_scaled_fp8_quant(backend, dtype, width):
    x = torch.randn(3, width).to(dtype)
    most, bound = x.float().abs().amax(1, keepdim=True), torch.tensor([0.5])
    for options, scale in [
        ({}, most.amax(0) / 448),
        ({"scale": torch.tensor(0.002)}, torch.tensor(0.002)),
        ({"use_per_token_if_dynamic": True}, most / 448),
        ({"use_per_token_if_dynamic": True, "scale_ub": bound}, most.minimum(bound) / 448),
    ]:
        given = moved(options | {"input": x}, backend.device)
        values, scales = backend.call(ops.scaled_fp8_quant, **given)
        torch.testing.assert_close(scales.cpu(), scale, rtol=1e-6, atol=0)
        exact = (x.float() / scale).clamp(-448, 448)
        torch.testing.assert_close(values.cpu().float(), exact, rtol=2**-4, atol=2**-9)
    padded, _ = ops.scaled_fp8_quant(x.to(backend.device), num_token_padding=5)
    assert padded.dtype == FP8 and padded.float().any(1).tolist() == [True] * 3 + [False] * 2


@pytest.mark.parametrize("symmetric", [True, False])
def test_scaled_int8_quant(backend, dtype, symmetric):
    x = (torch.randn(2, 3, 32) + 1).to(backend.device, dtype)
    x[0, 0], x[0, 1] = 0, 2
    values, scales, zeros = backend.call(ops.scaled_int8_quant, x, symmetric=symmetric)
    assert values.shape == x.shape and scales.shape == (6, 1) and (zeros is None) == symmetric
    codes = values.flatten(0, 1).int()
    restored = (codes - (0 if symmetric else zeros)) * scales
    assert ((restored - x.flatten(0, 1)).abs() <= 0.501 * scales).all()
    assert (codes[2:].abs().amax(1) >= 127).all() and (symmetric or (codes.amin(1) == -128).all())

    scale, azp = x.new_tensor([2**-6]).float(), None if symmetric else codes.new_tensor([-30])
    values, *_ = ops.scaled_int8_quant(x, scale, azp, symmetric)
    expected = ((x.float() * 64).round() - (0 if symmetric else 30)).clamp(-128, 127)
    assert torch.equal(values, expected.to(torch.int8))


def test_scaled_products_on_a_cpu():
    x, weight, bias = torch.randn(2, 3, 256), torch.randn(256, 256) / 16, torch.randn(256)
    (a, scale_a, _), (b, scale_b, _) = ops.scaled_int8_quant(x), ops.scaled_int8_quant(weight)
    out = ops.cutlass_scaled_mm(a, b.T, scale_a, scale_b, torch.float16, bias)
    torch.testing.assert_close(out, F.linear(x, weight, bias).half(), rtol=0, atol=0.06)

    a, b, scale_a, scale_b = x[0].to(FP8), weight.to(FP8), torch.rand(3, 2), torch.rand(2, 2)
    squares = b.float().view(2, 128, 2, 128), scale_a, scale_b
    expected = torch.einsum("mgk,gkhn,mg,gh->mhn", a.float().view(3, 2, 128), *squares)
    out = ops.cutlass_scaled_mm(a, b, scale_a, scale_b, torch.float16)
    assert_close(out, expected.flatten(1).half())


def test_routing_into_the_callers_buffers(backend):
    def buffer(*shape):
        return torch.full(shape, 99, dtype=torch.int32, device=backend.device)

    logits = torch.tensor([[0.0, 2, 1, -1], [3, 0, 1, 0], [0, 1, 2, -5]], device=backend.device)
    weights, ids, sources = buffer(3, 2).float(), buffer(3, 2), buffer(3, 2)
    backend.call(ops.topk_softmax, weights, ids, sources, logits)
    assert_close(weights, logits.softmax(1).topk(2).values.cpu())
    assert ids.tolist() == [[1, 2], [0, 2], [2, 1]] and sources.T.flatten().tolist() == [*range(6)]

    pairs, experts, length = buffer(6 + 4 * 1 + 2), buffer(6), buffer(1)
    backend.call(ops.moe_align_block_size, ids.long(), 4, 2, pairs, experts, length)
    assert pairs.tolist() == [2, 6, 0, 5, 1, 3, 4, 6, 6, 6, 6, 6]
    assert experts.tolist() == [0, 1, 2, 2, -1, -1] and length.item() == 8


@pytest.mark.parametrize("kind", ["auto", "fp8"])
def test_caching_and_attending(backend, dtype, kind):
    device, scales = backend.device, torch.tensor([[0.5], [0.25]], device=backend.device)
    query, key, value = (torch.randn(20, heads, 32, device=device).to(dtype) for heads in (4, 2, 2))
    caches = ops.allocate_kv_cache(4, 2, 16, 32, FP8 if kind == "fp8" else dtype, device)
    table, at = torch.tensor([[3, 1]], device=device), torch.arange(20, device=device)
    slots = table[0, at // 16] * 16 + at % 16
    backend.call(ops.reshape_and_cache, key, value, *caches, slots, kind, *scales)
    if kind == "fp8":
        key, value = (
            (x / s).to(FP8).float() * s for x, s in zip((key, value), scales, strict=True)
        )
    by_head = (x.transpose(0, 1).cpu().double() for x in (query, key, value))
    expected = F.scaled_dot_product_attention(*by_head, is_causal=True, scale=0.2, enable_gqa=True)

    rest = *caches, 2, 0.2, table, at[-1:] + 1, 16, 20, None, kind, *scales
    for count, starts in (1, None), (20, table.new_tensor([0, 20])):
        out = torch.zeros_like(query[-count:])
        backend.call(ops.paged_attention, out, query[-count:], *rest, starts)
        assert_close(out, expected.transpose(0, 1)[-count:].to(dtype))


def test_copying_and_swapping_blocks(backend):
    caches = [ops.allocate_kv_cache(4, 2, 16, 32, torch.half, backend.device) for _ in range(2)]
    keys, values = map(list, zip(*caches, strict=True))
    before = [cache.copy_(torch.randn(cache.shape)).clone() for cache in keys + values]
    ops.copy_blocks(keys, values, torch.tensor([[0, 2], [0, 3]]))
    for cache, old in zip(keys + values, before, strict=True):
        assert torch.equal(cache, old[[0, 1, 0, 0]])
        host = ops.allocate_swap_space(cache, 9)
        ops.swap_blocks(cache, host, torch.tensor([[1, 8]]))
        ops.swap_blocks(host, cache, torch.tensor([[8, 3], [0, 0]]))
        assert torch.equal(cache[3], old[1]) and not cache[0].any()


def test_refusals_name_the_cause():
    keys, values = ops.allocate_kv_cache(2, 1, 16, 16, torch.float32)
    x, one, pair = torch.ones(1, 1, 16), torch.tensor([1]), torch.tensor([[0, 1]])
    codes, attend = x[0].to(torch.int8), (keys, values, 1, 1.0, pair, one)
    bytes_ = ops.allocate_kv_cache(2, 1, 16, 16, FP8)
    for message, op, *arguments in [
        ("a slot is outside", ops.reshape_and_cache, x, x, keys, values, one + 2**32),
        ("allocate an 8-bit cache", ops.reshape_and_cache, x, x, keys, values, one, "fp8"),
        ("from allocate_kv_cache", ops.reshape_and_cache, x, x, keys[None], values, one),
        ("from allocate_kv_cache", ops.reshape_and_cache, x, x, values, keys, one),
        ("both be tensors", ops.reshape_and_cache, x, x, *bytes_, one, "fp8", 1.0, 1.0),
        ("float8_e5m2, not torch.uint8", ops.allocate_kv_cache, 2, 1, 16, 16, torch.uint8),
        ("same layout", ops.swap_blocks, keys, values, pair),
        ("the cache has 1 and 16", ops.paged_attention, x, x, *attend, 32, 1),
        ("query_start_loc", ops.paged_attention, x, x.repeat(2, 1, 1), *attend, 16, 1),
        ("multiples of 16", ops.allocate_kv_cache, 2, 1, 8, 16, torch.float32),
        ("out must have shape", ops.rms_norm, x[0], x, x[0, 0], 1e-5),
        ("whole heads of 32", ops.rotary_embedding, one, x, None, 32, x[0], True),
        ("give azp if", ops.scaled_int8_quant, x, one.float(), None, False),
        ("one element", ops.scaled_fp8_quant, x[0], x),
        ("a tensor of one", ops.scaled_fp8_quant, x[0], 0.5),
        ("bias must have", ops.cutlass_scaled_mm, codes, codes.T, one, one, torch.half, pair),
        ("scale_b must be", ops.cutlass_scaled_mm, codes, codes.T, one, pair, torch.half),
        ("or be longer", ops.moe_align_block_size, pair, 2, 4, one, one, one),
    ]:
        with pytest.raises(ValueError, match=message):
            op(*arguments)
