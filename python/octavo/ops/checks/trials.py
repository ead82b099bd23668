"""Small random calls that between them reach every kernel of a device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import ops
from octavo.ops import reference
from octavo.ops.checks.compare import Trial
from octavo.ops.gemm.w8a8 import W8A8Linear
from octavo.ops.moe.tiles import Tiling
from octavo.ops.quant.rotated import RotatedWeight
from octavo.ops.rowwise import native_activation
from octavo.ops.runtime.native import _C

_FP8 = torch.float8_e4m3fn
_EIGHT_BITS = 0.08  # What rounding a layer's inputs may cost.
_TF32 = 4e-3  # What a BLAS library may make of float32, if the program lets it.
_WIDTH = 256
_STEP_ROWS = 22


class Inputs:
    """A source of random tensors on a device, which are the same in every run."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.on_gpu = ops.is_gpu(device)
        self._random = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        """Normal float32 values, on the CPU."""
        return torch.randn(shape, generator=self._random)

    def floats(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.normal(*shape).to(self.device, dtype or self.dtype)

    def rows(self, tokens: int, width: int = _WIDTH) -> Tensor:
        """The inputs of a matrix product."""
        return self.floats(tokens, width, dtype=self.dtype if self.on_gpu else torch.float32)

    def parameters(self, *shape: int) -> Tensor:
        return self.floats(*shape, dtype=torch.float32)

    def logits(self) -> Tensor:
        return self.floats(2, 1000, dtype=torch.float32)

    def tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def cache(
        self,
        dtype: torch.dtype | None = None,
        pages: int = 6,
        page_size: int = 16,
        head_size: int = 64,
    ) -> ops.KVCache:
        cache = ops.KVCache.allocate(
            pages, 2, page_size, head_size, dtype or self.dtype, self.device
        )
        for tensor in cache.keys, cache.values:
            tensor.copy_(self.normal(*tensor.shape))
        if cache.keys.itemsize > 1:
            return cache
        return replace(cache, scales=self.floats(2, 2).float().sigmoid() + 0.5)

    def weight(self, kind: str, rows: int, width: int = _WIDTH) -> ops.Weight:
        """A CPU weight.

        `kind` is dense, int8, fp8, fp8-block, wfp8, w4 or w8 with -sparse, or a type of block.
        """
        if kind in ops.BLOCK_TYPES:
            return ops.BlockWeight.random(kind, rows, width, 1 / 16, self._random)
        normal = self.normal(rows, width)
        scales = (self.normal(rows, width // 128).sigmoid() / 64).half()
        if kind == "dense":
            return (normal / 16).to(self.dtype)
        if kind == "int8":
            return ops.Int8Weight((normal * 20).to(torch.int8), scales[:, :1].float(), width)
        if kind in ("fp8", "wfp8"):
            inputs = ops.InputScaling() if kind == "fp8" else None
            return ops.Fp8Weight((normal * 8).to(_FP8), scales[:, :1].float(), width, inputs)
        if kind == "fp8-block":
            squares = scales[::128].float().repeat_interleave(128, 0)[:rows]
            return ops.Fp8Weight((normal * 8).to(_FP8), squares, 128)
        bits, sparse = int(kind[1]), kind.endswith("sparse")
        codes = (normal.sigmoid() * (2**bits - 1)).byte()
        if sparse:
            codes[:, ::2] = 2 ** (bits - 1)
        return ops.GroupedWeight(codes, scales.float(), 128, bits, sparse=sparse)

    def rounding(self, kind: str) -> float:
        """The error that rounding may cause in a product with such a weight."""
        if kind == "dense":
            return 0
        widens = kind.startswith("w") or kind in ops.BLOCK_TYPES
        return _TF32 if self.on_gpu and widens else _EIGHT_BITS


Prepare = Callable[[Inputs], Trial]


class AttentionShape(NamedTuple):
    """The properties of a layer that decide which attention kernel it runs."""

    group: int = 2
    """The query heads to a KV head."""
    head_size: int = 64
    page_size: int = 16
    cache_dtype: torch.dtype | None = None
    causal: bool = True
    window: bool = False
    soft_cap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    spans: bool = False
    value_norm: bool = False


def _named(name: str, *args: Any, **kwargs: Any) -> Trial:
    return Trial(getattr(ops, name), getattr(reference, name), args, kwargs)


def _norm(make: Inputs) -> Trial:
    x, weight, bias = make.floats(3, 72), make.floats(72), make.floats(72)
    return _named("norm", x, weight, bias, eps=1e-5, center=True, residual=make.floats(3, 72))


def _rms_norm(make: Inputs) -> Trial:
    """Wide enough that several warps share a row."""
    return _named("norm", make.floats(2, 2048), make.floats(2048), eps=1e-5)


def linear(kind: str, tokens: int, make: Inputs, parts: int = 0) -> Trial:
    """`parts` is for a layer with 8-bit inputs: see `cutlass_scaled_mm`."""
    width = 1536 if tokens == 1 or parts else _WIDTH  # So deep a product is split along K.
    weight, bias = make.weight(kind, 128, width), make.normal(128).to(make.dtype)
    packed = ops.pack_linear(weight.to(make.device), bias.to(make.device), gated=True)
    packed = packed.rounding_inputs() if kind in ops.BLOCK_TYPES else packed
    packed = replace(packed, parts=parts) if isinstance(packed, W8A8Linear) else packed
    x = make.rows(tokens, width)
    if packed.input_format:  # FP8 holds these exactly, so rounding cannot pass for a fault.
        x = (3 * x).round().clamp(-7, 7) / 4
        x[:, ::128] = 7 / 4
    return Trial(
        lambda x: ops.linear(x, packed, "silu"),
        lambda x: reference.linear(x, weight, bias, "silu", gated=True),
        (x,),
        tolerance=make.rounding(kind),
    )


DENSE_SHAPES = (1, 128), (40, 2048), (70, 8192), (130, 8192)
"""Tokens and rows that between them reach each tile of `dense_matmul`, on an H100."""


def dense_matmul(tokens: int, rows: int, make: Inputs) -> Trial:
    weight, bias = make.floats(rows, 72) / 8, make.floats(rows)

    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = x.new_empty(tokens, rows // 2)
        _C.dense_matmul(out, x, weight, bias, native_activation("silu"), True)
        return out

    theirs = partial(reference.linear, activation="silu", gated=True)
    return Trial(ours, theirs, (make.rows(tokens, 72), weight, bias))


def table(kind: str, make: Inputs) -> Trial:
    """A trial of `embed`, from a table of blocks."""
    weight = make.weight(kind, 21)
    packed, dense = ops.pack_linear(weight.to(make.device)), ops.dequantize(weight)
    return Trial(
        lambda out, ids: ops.embed(out, packed, ids, scale=3.0),
        lambda out, ids: reference.embed(out, dense, ids, scale=3.0),
        (make.rows(3), make.tensor([20, 0, 7])),
    )


def _linear_rounding(tokens: int, make: Inputs) -> Trial:
    """Its inputs need no rounding, so even a level that multiplies in bfloat16 must be exact."""
    weight, x = make.normal(80, 200).bfloat16(), make.normal(tokens, 200).bfloat16().float()
    packed = ops.pack_linear(weight).rounding_inputs()
    return Trial(lambda x: ops.linear(x, packed), lambda x: reference.linear(x, weight), (x,))


def _linear_rotated(tokens: int, make: Inputs) -> Trial:
    codes = (make.normal(80, 512) * 20).to(torch.int8)
    weight = RotatedWeight(codes, make.normal(80, 1).sigmoid() / 64, 512, 512)
    packed, x = ops.pack_linear(weight), make.normal(tokens, 512)
    calls = (lambda x: ops.linear(x, packed)), (lambda x: reference.linear(x, weight))
    return Trial(*calls, (x,), tolerance=_EIGHT_BITS)


def quantize(name: str, into: ops.InputFormat, make: Inputs) -> Trial:
    """A trial of quantising, fused with `norm` or with `activate`."""
    norm = name == "norm"
    op: Any = ops.norm_and_quantize if norm else ops.quantize

    def restored(*args: Any, **kwargs: Any) -> Tensor:
        return _restored(op(*args, into=into, **kwargs))

    options = {"weight": make.floats(_WIDTH), "eps": 1e-5} if norm else {"activation": "gelu"}
    return Trial(restored, getattr(reference, name), (make.rows(3),), options, _EIGHT_BITS)


def _restored(rows: ops.Rows) -> Tensor:
    if isinstance(rows, Tensor):
        return rows
    block = rows.shape[1] // rows.scales.shape[1]
    return rows.values.float() * rows.scales.repeat_interleave(block, 1)


def sandwich_norm(into: ops.InputFormat | None, make: Inputs) -> Trial:
    def ours(residual: Tensor, branch: Tensor, *weights: Tensor) -> Tensor:
        inner, outer = (ops.NormWeights(weight, None, 1e-5) for weight in weights)
        return _restored(ops.sandwich_norm(residual, branch.clone(), inner, outer, into=into))

    def theirs(residual: Tensor, branch: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
        branch = reference.norm(branch, inner, eps=1e-5)
        return reference.norm(branch, outer, eps=1e-5, residual=residual)

    arguments = make.rows(3, 1024), make.rows(3, 1024), *(make.parameters(1024) for _ in "io")
    return Trial(ours, theirs, arguments, tolerance=_EIGHT_BITS if into else 0)


def add_normed(make: Inputs) -> Trial:
    return Trial(
        lambda total, x, weight: ops.add_normed(total, x.clone(), ops.NormWeights(weight, None, 0)),
        lambda total, x, weight: reference.copy(
            total, reference.norm(x, weight, eps=0), accumulate=True
        ),
        (make.rows(3), make.rows(3), make.parameters(_WIDTH)),
    )


def gate_and_quantize(size: int, into: ops.InputFormat, make: Inputs) -> Trial:
    """A trial of a gated norm over groups of this size, or for zero, of a gate alone."""
    x, gate = (make.rows(3, 1024).unflatten(1, (-1, size or 1024)) for _ in "xg")

    def ours(x: Tensor, gate: Tensor, weight: Tensor | None) -> Tensor:
        return _restored(ops.gate_rows(x, gate, "silu", weight, 1e-5, into=into))

    def theirs(x: Tensor, gate: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return reference.apply_gate(x, gate, "silu").flatten(1)
        return reference.gated_norm(x, gate, weight, eps=1e-5).flatten(1)

    arguments = x, gate, make.parameters(size) if size else None
    return Trial(ours, theirs, arguments, tolerance=_EIGHT_BITS)


def rotate_and_cache(shape: AttentionShape, make: Inputs) -> Trial:
    size = shape.head_size
    return _named(
        "rotate_and_cache",
        *(make.floats(3, heads, size) for heads in (2 * shape.group, 2, 2)),
        norm_weights=tuple(make.floats(size, dtype=torch.float32) for _ in "qk"),
        positions=make.tensor([0, 7, 3]),
        cos_sin=make.floats(8, size, dtype=torch.float32),
        cache=make.cache(shape.cache_dtype, 2, shape.page_size, size),
        slots=make.tensor([5, -1, shape.page_size + 9]),
        normalize_values=shape.value_norm,
    )


def rotate_rows(cache_dtype: torch.dtype | None, make: Inputs) -> Trial:
    """A latent vector's norm, and the rotary of the key beside it."""
    x, cache = make.floats(5, 1, 576), make.floats(2, 1, 16, 576, dtype=cache_dtype)
    return _named(
        "rotate_rows",
        *(x, torch.zeros_like(x)),
        norm_size=512,
        weight=make.parameters(512),
        rotary_start=512,
        positions=make.tensor([0, 7, 3, 1, 2]),
        cos_sin=make.parameters(8, 64),
        interleaved=True,
        cache=cache,
        cache_scales=make.parameters(1).sigmoid() if cache.itemsize == 1 else None,
        slots=make.tensor([5, -1, 25, 0, 31]),
    )


def _grouped_linear(make: Inputs) -> Trial:
    matrices = [make.weight("dense", 40, 128) for _ in range(3)]
    packed = ops.pack_grouped([matrix.to(make.device) for matrix in matrices])
    return Trial(
        lambda x: ops.grouped_linear(x, packed),
        lambda x: reference.grouped_linear(x, matrices),
        (make.rows(5, 3 * 128).unflatten(1, (3, -1)),),
        tolerance=_TF32 if make.on_gpu else 0,
    )


def attention(shape: AttentionShape, queries: int, length: int, make: Inputs) -> Trial:
    """One sequence with so many queries and keys, beside one that decodes."""
    pages, heads = -(-length // shape.page_size), 2 * shape.group
    cache = make.cache(shape.cache_dtype, 2 * pages, shape.page_size, shape.head_size)
    table = make.normal(2 * pages).argsort().view(2, pages).tolist()
    last_keys = [0] * (queries // 4) + [length - 2] * (queries - queries // 4) + [0]
    return _named(
        "attention",
        make.floats(queries + 1, heads, shape.head_size) * 2,
        cache,
        *map(make.tensor, (table, [0, queries, queries + 1], [length, 18])),
        scale=shape.head_size**-0.5,
        causal=shape.causal,
        window=shape.window * (length * 3 // 4),
        soft_cap=shape.soft_cap,
        alibi_slopes=make.floats(heads).float().abs() / 64 if shape.alibi else None,
        sinks=make.parameters(heads) + 5 if shape.sinks else None,
        last_keys=make.tensor(last_keys) if shape.spans else None,
        max_queries=queries,
    )


def pool_groups(width: int, ratio: int, overlap: bool, make: Inputs) -> Trial:
    """A chunk that starts within a group and goes on in the next page, beside one that decodes.

    With `overlap` it is gated and rotates as in DeepSeek-V4, and otherwise it takes means.
    """
    size, channels = max(ratio, 16), width * (1 + overlap)
    at = [(0, position) for position in range(size - 3, size + 6)] + [(1, 2 * size - 1)]
    tables = [[3, 0], [1, 2]], [[0, 2], [3, 1]]
    slots = ([table[s][p // size] * size + p % size for s, p in at] for table in tables)
    values, gates = make.rows(len(at), 2 * channels).chunk(2, 1)
    gated = {"position_bias": make.parameters(ratio, channels), "interleaved": True}
    return _named(
        "pool_groups",
        values,
        gates if overlap else None,
        make.floats(4, 1, size, 2 * channels),
        make.floats(4, 1, size // ratio, width),
        *map(make.tensor, ([p for _, p in at], *slots, tables[0], [0, len(at) - 1, len(at)])),
        overlap=overlap,
        norm_weight=make.parameters(width),
        cos_sin=make.parameters(2 * size, 16),
        **(gated | {"trailing": True} if overlap else {"step_angles": True}),
    )


def select_entries(heads: int, width: int, cache_dtype: torch.dtype | None, make: Inputs) -> Trial:
    """A chunk and a decode, in whole numbers: no rounding can then change an entry's rank."""

    def call(op: Any, query: Tensor, weights: Tensor, keys: Tensor, *layout: Tensor) -> Any:
        source = ops.RowSource(keys, layout[0], ratio=2)
        return op(query, weights, source, *layout[1:], top_k=21, expand=True, tail=True)

    query, weights = make.rows(3, heads * width).view(3, heads, -1), make.rows(3, heads)
    keys = make.floats(40, 1, 8, width).round().to(cache_dtype or make.dtype)
    table = [list(range(39, -1, -1)), list(range(40))]
    layout = map(make.tensor, (table, [0, 2, 3], [601, 18]))
    args = query.round(), weights.round(), keys, *layout
    return Trial(partial(call, ops.select_entries), partial(call, reference.select_entries), args)


def attend_rows(
    shape: tuple[int, int, int], cache_dtype: torch.dtype | None, sparse: bool, make: Inputs
) -> Trial:
    """A chunk beside a decode whose entries are split. `shape` is the heads, keys and values.

    If `sparse`, tokens attend to a selection, a window and sinks, and narrow values lie apart.
    """
    (heads, width, value_size), fp8 = shape, cache_dtype is not None and cache_dtype.itemsize == 1

    def call(op: Any, query: Tensor, keys: Tensor, table: Tensor, *rest: Tensor) -> Tensor:
        starts, lengths, sinks, scales, *selection = rest
        values = keys[1:] if sparse and width == value_size <= 256 else None
        source = ops.RowSource(keys[:-1], table, values, scales=scales if fp8 else None)
        sources, options = [source], {"scale": width**-0.5, "value_size": value_size}
        if sparse:
            chosen = replace(source, selection=ops.Selection(*selection))
            sources, options = [replace(source, window=9), chosen], options | {"sinks": sinks}
        return op(query, sources, starts, lengths, **options)

    query = 2 * make.rows(4, heads * width).view(4, heads, -1)
    keys = make.floats(18, 1, 16, width, dtype=cache_dtype)
    layout = [list(range(17)), list(range(16, -1, -1))], [0, 3, 4], [18, 270]
    selection = [list(range(0, 270, 3))] * 4, [6, 0, 2, 90]
    floats = make.parameters(heads) + 2, make.parameters(2, 1).sigmoid() + 0.5
    args = query, keys, *map(make.tensor, layout), *floats, *map(make.tensor, selection)
    return Trial(partial(call, ops.attend_rows), partial(call, reference.attend_rows), args)


def _states(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    """The last arguments of a recurrent op: a decode, a fresh chunk with a snapshot, and drafts."""
    targets = [0, *[-1] * 9, 2, *[-1] * 8, 3, 4, 1]
    slots = map(make.tensor, ([0, 1, _STEP_ROWS - 2, _STEP_ROWS], [0, -1, 1], targets))
    return make.floats(5, *shape, dtype=torch.float32), *slots


def causal_conv(taps: int, gated: bool, make: Inputs, dilation: int = 1) -> Trial:
    x, before, after = make.rows(_STEP_ROWS, 3 * 72).chunk(3, 1)
    weight, bias = make.parameters(taps, 72), make.parameters(72)
    options = {"input_gate": before, "output_gate": after} if gated else {"activation": "silu"}
    states = _states(make, (taps - 1) * dilation, 72)
    return _named("causal_conv", x, weight, bias, *states, dilation=dilation, **options)


def _hash_ngrams(make: Inputs) -> Trial:
    ids = make.tensor([7 * token % 5 * 50_000 for token in range(_STEP_ROWS)])
    multipliers = make.tensor([3**27, 5**19, 7**15], torch.int64)
    sizes, offsets = make.tensor([[20_000_003, 11, 101, 997], [0, 3 * 10**7, 10**8, 10**9]])
    states, *slots = _states(make, 2)
    states = states.mul(999).abs().round()
    return _named("hash_ngrams", ids, multipliers, sizes, offsets, states, *slots, boundary=50_000)


def _gather_rows(stored: torch.dtype | None, make: Inputs) -> Trial:
    """A table of uint8 is NVFP4."""
    table, scales = make.floats(6, 32, dtype=stored), None
    if stored == torch.uint8:
        table, scales = make.parameters(6, 4).view(stored), make.floats(6, 2, dtype=_FP8)
    out, ids = make.rows(2, 96).unflatten(1, (3, 32)), make.tensor([[9, 3, 4], [10, 7, 4]])
    return _named("gather_rows", out, table, ids, scales, 0.5, first=4)


def _gated_streams(op: str, make: Inputs) -> Trial:
    """A trial of one of the ops of gated residual streams."""
    streams, other = (make.rows(2, 3 * 72).unflatten(1, (3, 72)) for _ in range(2))
    branch, gates, weights = make.rows(2, 72), make.rows(2, 3), make.parameters(2, 3, 72)
    if op == "norm_streams":
        return _named(op, streams, weights[0], branch, gates, eps=1e-5)
    if op == "inject_value":
        return _named(op, streams, other, branch, *weights, eps=1e-5)
    return _named(op, streams, other) if op == "gated_sum" else _named(op, streams, branch, gates)


def _norm_by_squares(make: Inputs) -> Trial:
    squares, weight = make.parameters(3, 2).exp(), make.parameters(72)
    return _named("norm_by_squares", make.rows(3, 72), squares, weight, 48, eps=1e-5, ranks=2)


def scan(op: str, key_size: int, value_size: int, make: Inputs) -> Trial:
    """A trial of `gated_delta_rule` or `mamba2_scan`, in which two heads share a key."""
    query, key = (make.rows(_STEP_ROWS, key_size)[:, None] for _ in "qk")
    value = make.rows(_STEP_ROWS, 2 * value_size).unflatten(1, (2, -1))
    dt, beta = make.rows(_STEP_ROWS, 4).chunk(2, 1)
    a_log, dt_bias, skip = make.parameters(2) - 2, make.parameters(2), make.parameters(2)
    states = _states(make, 2, key_size, value_size)
    if op == "mamba2_scan":
        return _named(op, value, key, query, dt, a_log, dt_bias, skip, *states)
    return _named(op, query, key, value, dt, beta, a_log, dt_bias, *states)


def kda(key_size: int, value_size: int, lower_bound: float, make: Inputs) -> Trial:
    """A trial of `gated_delta_rule` with a decay for each channel of the key."""
    trial = scan("gated_delta_rule", key_size, value_size, make)
    query, key, value, _, beta, a_log, _, *states = trial.args
    dt = make.rows(_STEP_ROWS, 2 * key_size).unflatten(1, (2, -1))
    args = query, key, value, dt, beta, a_log + 2, make.parameters(2, key_size) - 2, *states
    return replace(trial, args=args, kwargs={"lower_bound": lower_bound})


def _streams(op: str, make: Inputs) -> Trial:
    """More tokens than a GPU's block has, and more columns than a chunk."""
    tokens, width, logits = 17, 136, 24 if op == "read_streams" else 4
    streams = make.rows(tokens, 4 * width).unflatten(1, (4, -1))
    written = make.rows(tokens, width), make.parameters(tokens, 5, 4)
    if op == "write_streams":
        return _named(op, streams, *written)
    weights = make.parameters(logits, 4, width) / 32, *make.parameters(2, logits)
    if op == "collapse_streams":
        return _named(op, streams, *weights, eps=1e-5, gate_eps=1e-6)
    options = {"eps": 1e-5, "gate_eps": 1e-6, "iterations": 20}
    trial = _named(op, streams, *weights, make.parameters(width), *written, **options)
    # A stream may round either way, and the gates follow it.
    return replace(trial, tolerance=0 if streams.itemsize == 4 else _TF32)


def _gated_norm(size: int, gate_first: bool, make: Inputs) -> Trial:
    x, gate = (make.rows(2, 3 * size).unflatten(1, (3, size)) for _ in range(2))
    return _named("gated_norm", x, gate, make.parameters(3, size), eps=1e-5, gate_first=gate_first)


def _topk_sigmoid(make: Inputs) -> Trial:
    options = {"groups": 4, "top_groups": 2, "scale": 2.5}
    return _named("topk_sigmoid", make.floats(5, 40), 3, make.parameters(40), **options)


def _topk_by_table(make: Inputs) -> Trial:
    lookup = {"table": make.tensor([[7, 0], [3, 39]]), "token_ids": make.tensor([1, 0, 1])}
    return _named("topk_softplus", make.floats(3, 40), 2, scale=1.5, **lookup)


def fused_moe(
    kind: str,
    tokens: int,
    tile: Tiling | None,
    make: Inputs,
    gated: bool = True,
    biased: bool = False,
    clamped: bool = False,
) -> Trial:
    rows = 2 * _WIDTH if gated else _WIDTH
    experts = [(make.weight(kind, rows), make.weight(kind, _WIDTH)) for _ in range(3)]
    biases = (make.normal(3, rows), make.normal(3, _WIDTH)) if biased else None
    activation: Any = ops.ClampedSwiGLU(1.5, 1.7, 1.0) if clamped else "silu"
    packed = ops.pack_experts(
        3,
        lambda e: experts[e][0].to(make.device),
        lambda e: experts[e][1].to(make.device),
        gated=gated,
        biases=biases,
    )
    routing = (each.to(make.device) for each in reference.topk_softmax(make.normal(tokens, 3), 2))
    return Trial(
        lambda x, weights, ids: ops.fused_moe(x, packed, weights, ids, activation, tile=tile),
        lambda x, weights, ids: reference.fused_moe(
            x, experts, weights, ids, activation, gated=gated, biases=biases
        ),
        (make.rows(tokens), *routing),
        tolerance=make.rounding(kind),
    )


def _sum_experts(make: Inputs) -> Trial:
    products, ids = make.rows(2, 3 * 72).unflatten(1, (3, 72)), make.tensor([[2, -1, 0], [4, 1, 3]])
    shared = {"shared": make.rows(2, 72), "shared_gate": make.rows(2, 1)}
    return _named("sum_experts", products, make.parameters(2, 3), ids, 4, **shared)


def _lora(lookup: bool, make: Inputs) -> Trial:
    pairs = [((make.normal(r, _WIDTH) / 16).to(make.dtype), make.normal(48, r)) for r in (16, 4)]
    adapters = [[(a, (b / 4).to(make.dtype))] for a, b in pairs]
    bank = ops.AdapterBank.allocate(2, 16, _WIDTH, [48], make.dtype, make.device, lookup=lookup)
    for slot, adapter in enumerate(adapters):
        bank.write(slot, adapter)

    def ours(out: Tensor, x: Tensor, *lists: Tensor) -> None:
        shrink, segments = ops.lora_lookup if lookup else ops.lora_shrink, ops.Segments(*lists)
        ops.lora_expand(out, shrink(x, bank, segments), bank, segments)

    def theirs(out: Tensor, x: Tensor, *lists: Tensor) -> None:
        shrink = reference.lora_lookup if lookup else reference.lora_shrink
        segments = ops.Segments(*lists)
        reference.lora_expand(out, shrink(x, adapters, segments), adapters, segments, [48])

    x, lists = make.tensor([9, 200, 0]) if lookup else make.rows(3), ([2, 0, 1], [0, 2, 3])
    return Trial(ours, theirs, (make.rows(3, 48) / 16, x, *map(make.tensor, lists)))


def _penalize(make: Inputs) -> Trial:
    seen = map(make.tensor, ([[3, 9, 3, 500], [7, 7, 1, 0]], [1, 0], [1, 2], [3, 4]))
    penalties = make.tensor([[1.3, 1], [0.5, 0], [0.2, 0.4]], torch.float32)
    return _named("penalize", make.logits(), *seen, *penalties)


def _sample(make: Inputs) -> Trial:
    temperature, min_p, top_p = make.tensor([[0.8, 0], [0.01, 0], [0.9, 1]], torch.float32)
    top_k, seeds, at = make.tensor([50, 0]), make.tensor([1, 2], torch.int64), make.tensor([9, 0])
    return _named("sample", make.logits(), temperature, min_p, top_k, top_p, seeds, at)


TRIALS: dict[str, Prepare] = {
    "embed": lambda m: _named("embed", m.floats(2, 40), m.floats(9, 40), m.tensor([8, 1])),
    "copy": lambda m: _named("copy", m.floats(3, 40), m.floats(3, 40), accumulate=True),
    "norm": _norm,
    "norm rms": _rms_norm,
    "activate": lambda m: _named("activate", m.floats(3, 80), "gelu", gated=True),
    "clamped_swiglu": lambda m: _named("clamped_swiglu", m.rows(3, 80), 1.0),
    "apply_gate": lambda m: _named("apply_gate", m.rows(3), m.rows(3)),
    "gated_norm": partial(_gated_norm, 128, False),
    "gated_norm wide": partial(_gated_norm, 1024, True),
    **{
        f"linear {kind} x{tokens}": partial(linear, kind, tokens)
        for kind in ("dense", "int8", "fp8", "fp8-block", "w4", "w8", "w4-sparse")
        for tokens in (1, 130)
    },
    "linear Q4_K x1": partial(linear, "Q4_K", 1),
    "linear Q8_0 x17": partial(linear, "Q8_0", 17),
    "linear MXFP4 x17": partial(linear, "MXFP4", 17),
    "table Q6_K": partial(table, "Q6_K"),
    "rotate_and_cache": partial(rotate_and_cache, AttentionShape()),
    "rotate_and_cache 512": partial(
        rotate_and_cache, AttentionShape(head_size=512, value_norm=True)
    ),
    "rotate_rows": partial(rotate_rows, None),
    "rotate_rows fp8": partial(rotate_rows, _FP8),
    "grouped_linear": _grouped_linear,
    "attention decode": partial(attention, AttentionShape(), 1, 45),
    "attention prefill": partial(attention, AttentionShape(), 37, 45),
    "attention fp8": partial(attention, AttentionShape(cache_dtype=_FP8), 5, 45),
    "attention sinks": partial(attention, AttentionShape(window=True, sinks=True), 37, 45),
    "attention 512 spans": partial(attention, AttentionShape(head_size=512, spans=True), 37, 45),
    "select_entries": partial(select_entries, 32, 128, None),
    "attend_rows": partial(attend_rows, (8, 576, 512), None, False),
    "attend_rows sparse": partial(attend_rows, (8, 256, 256), _FP8, True),
    "copy_pages": lambda m: _named("copy_pages", m.cache(), m.cache(), m.tensor([[0, 3], [5, 1]])),
    "pool_groups": partial(pool_groups, 512, 4, True),
    "pool_groups means": partial(pool_groups, 128, 128, False),
    "causal_conv": partial(causal_conv, 4, False),
    "causal_conv gated": partial(causal_conv, 3, True),
    "causal_conv dilated": partial(causal_conv, 4, False, dilation=3),
    "hash_ngrams": _hash_ngrams,
    "gather_rows": partial(_gather_rows, None),
    "gather_rows fp8": partial(_gather_rows, _FP8),
    "gather_rows NVFP4": partial(_gather_rows, torch.uint8),
    **{
        op: partial(_gated_streams, op)
        for op in ("add_to_streams", "norm_streams", "gated_sum", "inject_value")
    },
    "mean_squares": lambda m: _named("mean_squares", m.rows(3, 72), 48),
    "norm_by_squares": _norm_by_squares,
    "gated_delta_rule": partial(scan, "gated_delta_rule", 128, 40),
    "gated_delta_rule kda": partial(kda, 128, 40, -5.0),
    "mamba2_scan": partial(scan, "mamba2_scan", 128, 40),
    **{op: partial(_streams, op) for op in ("write_streams", "read_streams", "collapse_streams")},
    "topk_sigmoid": _topk_sigmoid,
    "topk_softmax": lambda m: _named("topk_softmax", m.floats(5, 8), 2),
    "topk_softmax scaled": lambda m: _named(
        "topk_softmax", m.floats(5, 8), 2, expert_scales=m.parameters(8)
    ),
    "topk_softplus": lambda m: _named("topk_softplus", m.floats(5, 40), 3, m.parameters(40)),
    "topk_softplus table": _topk_by_table,
    "moe_align_block_size": lambda m: _named("moe_align_block_size", m.tensor([[2, 0]] * 5), 4, 3),
    "fused_moe dense": partial(fused_moe, "dense", 3, None),
    "fused_moe w4": partial(fused_moe, "w4", 3, None),
    "fused_moe MXFP4": partial(fused_moe, "MXFP4", 3, None),
    "fused_moe clamped": partial(fused_moe, "dense", 3, None, biased=True, clamped=True),
    "sum_experts": _sum_experts,
    "lora": partial(_lora, False),
    "lora_lookup": partial(_lora, True),
    "penalize": _penalize,
    "sample": _sample,
    "logprobs": lambda m: _named("logprobs", m.logits(), m.tensor([3, 999]), 5),
}
"""The trials for every device."""

CPU_TRIALS: dict[str, Prepare] = {
    f"linear {name} x{tokens}": partial(prepare, tokens)
    for name, prepare in (("rounding", _linear_rounding), ("rotated", _linear_rotated))
    for tokens in (1, 45)
}

GPU_TRIALS: dict[str, Prepare] = {
    "linear w4 x513": partial(linear, "w4", 513),
    "dense_matmul": partial(dense_matmul, 3, 128),
    "sandwich_norm": partial(sandwich_norm, None),
    "gate_and_quantize": partial(gate_and_quantize, 128, ops.InputFormat(_FP8)),
    "quantize": partial(quantize, "activate", ops.InputFormat(_FP8)),
    "norm_and_quantize": partial(quantize, "norm", ops.InputFormat(torch.int8)),
}
"""The trials of kernels that only a GPU has."""
