"""Tensor parallelism, applied to a model from outside.

A branch's first layer is cut by rows and its last by columns, so each rank computes a part of the
branch's output alone, and one sum a branch joins them. The vocabulary is cut by rows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from octavo.layers.collectives import ParallelState, SplitEmbedding, SplitHead
from octavo.layers.moe import Experts
from octavo.models.blocks.experts import SparseMLP
from octavo.models.blocks.transformer import MLP, Attention
from octavo.models.decoder import Decoder
from octavo.ops.runtime.callbacks import callback
from octavo.weights.repository import LoadError
from octavo.weights.shard_spec import ShardSpec

# Kernels round a quantised layer's inputs in blocks of this many, so cuts between them are exact.
_BLOCK = 32


def check_shards(model: Decoder, shards: int) -> None:
    if reason := next(_obstacles(model, shards), None):
        sizes = range(1, model.architecture.heads + 1)
        possible = [str(n) for n in sizes if next(_obstacles(model, n), None) is None]
        raise LoadError(
            f"tensor_parallel_size={shards} cannot work: {reason}. It may be {', '.join(possible)} "
            f"for this model; pipeline_parallel_size has no such limit."
        )


def keep_shard(model: Decoder, parallel: ParallelState) -> None:
    for branch in _branches(model):
        for module in branch.modules():
            if isinstance(module, Attention):
                _cut_attention(module, parallel)
            elif isinstance(module, MLP | Experts):
                _cut_mlp(module, parallel.share(*_inner(model, module, parallel.shards)))
        branch.register_forward_hook(lambda _, __, out: callback(parallel.add_up, out))

    held = parallel.share(model.vocab_size)
    if hasattr(model, "head"):
        model.head.shard = ShardSpec(rows=(held,))
        widths = [
            len(replace(parallel, rank=r).share(model.vocab_size)) for r in range(parallel.shards)
        ]
        model.set_submodule("head", SplitHead(model.head, widths, parallel))
    if hasattr(model, "embedding"):
        model.embedding.shard = ShardSpec(rows=(held,))
        model.set_submodule("embedding", SplitEmbedding(model.embedding, held, parallel))


def _branches(model: Decoder) -> Iterator[nn.Module]:
    """A branch of a kind that another package defines stays whole on every rank."""
    for block in model.blocks:
        yield from (m for m in block.children() if isinstance(m, Attention | MLP | SparseMLP))


def _obstacles(model: Decoder, shards: int) -> Iterator[str]:
    for module in (module for branch in _branches(model) for module in branch.modules()):
        if isinstance(module, Attention):
            heads, kv_heads = module.paged.heads, module.paged.kv_heads
            width, group = module.out.in_features // shards, _group(model, *module.out.parts)
            if heads % shards:
                yield f"it does not divide the {heads} attention heads"
            elif kv_heads % shards and shards % kv_heads:
                yield f"it neither divides the {kv_heads} KV heads nor is a multiple of them"
            elif width % group and group % width and shards > 1:
                yield f"a rank's {width} attention outputs would split quantised groups of {group}"
        elif isinstance(module, MLP | Experts):
            inner, unit = _inner(model, module, shards)
            if -(-inner // unit) < shards:
                yield f"an MLP of {inner} has too few quantised groups of {unit}"


def _inner(model: Decoder, mlp: MLP | Experts, shards: int) -> tuple[int, int]:
    """Its inner size, and the unit that this is cut in."""
    if isinstance(mlp, MLP):
        inner, group = mlp.down.in_features, _group(model, *mlp.down.parts)
    else:
        inner, group = mlp.inner, _group(model, f"{mlp.name}.0.down_proj")
    unit = math.lcm(group, _BLOCK)
    return inner, unit if -(-inner // unit) >= shards else group


def _group(model: Decoder, module: str) -> int:
    """How many columns share a scale, if not all."""
    scheme = model.quantization.scheme(module, "block", torch.device("cpu"))
    return (scheme and scheme.group_size) or 1


def _cut_attention(attention: Attention, parallel: ParallelState) -> None:
    paged = attention.paged
    size, per_kv_head = paged.head_size, paged.heads // paged.kv_heads
    heads = parallel.share(paged.heads)
    # With more ranks than KV heads, neighbours hold the same one.
    kv_heads = range(heads.start // per_kv_head, -(-heads.stop // per_kv_head))
    if paged.interleaved:
        stride = per_kv_head + 2
        queries = [head // per_kv_head * stride + head % per_kv_head for head in heads]
        others = [head * stride + per_kv_head + i for i in (0, 1) for head in kv_heads]
        runs = [range(head, head + 1) for head in queries + others]
    else:
        firsts = paged.heads, paged.heads + paged.kv_heads
        runs = [heads, *(range(kv_heads.start + first, kv_heads.stop + first) for first in firsts)]
    attention.qkv.shard = ShardSpec(
        rows=tuple(range(run.start * size, run.stop * size) for run in runs)
    )
    attention.out.shard = ShardSpec(columns=range(heads.start * size, heads.stop * size))
    paged.keep_heads(heads, kv_heads)


def _cut_mlp(mlp: MLP | Experts, held: range) -> None:
    def both_halves(inner: int) -> ShardSpec:
        return ShardSpec(rows=(held, range(held.start + inner, held.stop + inner)))

    if isinstance(mlp, Experts):
        mlp.shards = both_halves(mlp.inner), ShardSpec(columns=held)
    else:
        mlp.up.shard = (
            both_halves(mlp.down.in_features) if mlp.up.gated else ShardSpec(rows=(held,))
        )
        mlp.down.shard = ShardSpec(columns=held)
