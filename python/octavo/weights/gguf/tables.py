"""Tables that say which of a model's tensors each of a file's is, and how to apply them."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from octavo import ops
from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.undo import Undo

Target = str | tuple[Any, ...] | None
"""A model's name, alone or followed by the `Undo`s to apply in turn. None is a tensor to skip."""

Table = Mapping[Any, Target]
"""Targets by the file's names, or by tuples of names whose rows are joined.

A name is a tensor's, or a module's for both its weight and its bias. `{}` is a block's number. A
target with one more `{}` is a module for each expert, all of which the file stacks.
"""

_BLOCK = re.compile(r"(?<=blk\.)\d+(?=\.)")
_FUSED = re.compile(r"(blk\.(\d+)\.)(attn_qkv|attn_qkv_gate|ssm_beta_alpha|ffn_gate_up_exps)(\..+)")


@dataclass(frozen=True)
class Translation:
    """A file in transformers' terms."""

    config: dict[str, Any]
    outer: Table
    """The tensors outside the blocks, relative to `base`."""
    block: Table
    """The tensors of a block, relative to `base`, `blocks` and the block's number."""
    base: str = "model."
    blocks: str = "layers"
    head: str = "lm_head"
    """What the file calls `output`. It is not relative to `base`."""
    stored_blocks: str = "blk"
    more: Table = field(default_factory=dict)
    """Tensors whose names are relative to nothing."""
    before_joining: Mapping[str, Undo] = field(default_factory=dict)
    """What makes rows of a tensor that is joined with others, by its whole name."""

    def table(self) -> Table:
        inside = f"{self.stored_blocks}.{{}}.", f"{self.base}{self.blocks}.{{}}."
        parts = _within("", self.base, self.outer), _within(*inside, self.block)
        return {"output": self.head, **parts[0], **parts[1], **self.more}


class _Piece(NamedTuple):
    """Some rows of a stored tensor, or of each matrix in a stack."""

    tensor: str
    rows: slice | None = None
    scale: str | None = None
    """The tensor with a factor for the matrix, or for each of a stack's, as NVFP4 has."""
    undo: Undo | None = None

    def read(self, file: GgufFile, expert: int | None) -> ops.Weight:
        weight = file.read(self.tensor, expert)
        if self.scale and isinstance(weight, ops.BlockWeight):
            weight = replace(weight, scales=weight.scales * file.numbers(self.scale)[expert or 0])
        weight = weight if self.rows is None else weight[self.rows]
        return self.undo(weight) if self.undo else weight


@dataclass(frozen=True)
class Source:
    """Where one of the model's tensors is stored. Calling it reads the tensor."""

    file: GgufFile
    pieces: tuple[_Piece, ...]
    undo: tuple[Undo, ...] = ()
    expert: int | None = None

    @property
    def type(self) -> str:
        return self.file.tensors[self.pieces[0].tensor].type

    def __call__(self) -> ops.Weight:
        try:
            weight = ops.concatenate([piece.read(self.file, self.expert) for piece in self.pieces])
            for step in self.undo:
                weight = step(weight)
        except (RuntimeError, IndexError):
            name = self.pieces[0].tensor
            raise GgufError(
                f"tensor {name} of {self.file} has the shape {list(self.file.shape(name))}, which "
                f"does not suit the file's settings; convert the model again"
            ) from None
        return weight


def sources(
    file: GgufFile, translation: Translation, layers: int | None = None, experts: int | None = None
) -> dict[str, Source]:
    """A file's tensors by the model's names. One that the table lacks keeps its own.

    Only the first `layers` blocks are listed, and of each stack only the first `experts`.
    """
    table = translation.table()
    pieces = {
        name: piece._replace(undo=translation.before_joining.get(_BLOCK.sub("{}", name)))
        for name, piece in _unfused(file, splits_attention="blk.{}.attn_q" in table)
    }
    keys = {name: key for key in table for name in (key if isinstance(key, tuple) else [key])}
    _attach_scales(file, pieces, keys)
    found: dict[str, Source] = {}
    for name, piece in pieces.items():
        numbers, pattern = _BLOCK.findall(name), _BLOCK.sub("{}", name)
        if numbers and layers is not None and int(numbers[0]) >= layers:
            continue
        module, dot, last = pattern.rpartition(".")
        is_module = pattern not in keys and last in ("weight", "bias")
        key, suffix = (keys.get(module), dot + last) if is_module else (keys.get(pattern), "")
        group = key if isinstance(key, tuple) else (key,)
        names = [each.format(*numbers) + suffix for each in group if each]
        if key is None or not all(each in pieces for each in names):
            found[name] = Source(file, (piece,))
        elif target := table[key]:
            own, *undo = (target,) if isinstance(target, str) else target
            source = Source(file, tuple(pieces[each] for each in names), tuple(undo))
            if own.count("{}") == len(numbers):
                found[own.format(*numbers) + suffix] = source
                continue
            for expert in range(file.shape(piece.tensor)[0])[:experts]:
                found[own.format(*numbers, expert) + suffix] = replace(source, expert=expert)
    return found


def _attach_scales(file: GgufFile, pieces: dict[str, _Piece], named: Container[str]) -> None:
    """Make each NVFP4 matrix's factor a part of it, unless the model has a tensor for that."""
    for name, piece in list(pieces.items()):
        if file.tensors[piece.tensor].type == "NVFP4":
            module = piece.tensor.removesuffix(".weight")
            pieces.pop(f"{module}.input_scale", None)  # Only for inputs of 4 bits.
            if file.has(scale := f"{module}.scale") and _BLOCK.sub("{}", scale) not in named:
                pieces.pop(scale, None)
                pieces[name] = piece._replace(scale=scale)


def _within(stored: str, own: str, table: Table) -> Table:
    def key(names: str | tuple[str, ...]) -> object:
        return stored + names if isinstance(names, str) else tuple(stored + n for n in names)

    def target(to: Target) -> Target:
        return own + to if isinstance(to, str) else to and (own + to[0], *to[1:])

    return {key(names): target(to) for names, to in table.items()}


def _unfused(file: GgufFile, splits_attention: bool) -> Iterator[tuple[str, _Piece]]:
    """The file's tensors, with those that a converter may or may not fuse taken apart."""
    for name, stored in file.tensors.items():
        sizes: dict[str, int] = {}
        if match := _FUSED.fullmatch(name):
            block, layer, kind, suffix = match.groups()
            rows = stored.shape[kind == "ffn_gate_up_exps"]
            if kind == "ffn_gate_up_exps":
                sizes = dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], rows // 2)
            elif kind == "ssm_beta_alpha":
                sizes = dict.fromkeys(["ssm_beta", "ssm_alpha"], rows // 2)
            elif kind == "attn_qkv_gate":
                gate = file[".ssm.inner_size"]
                sizes = {"attn_qkv": rows - gate, "attn_gate": gate}
            elif splits_attention and file.has(f"{block}attn_output.weight"):
                keys = _key_rows(file, int(layer))
                sizes = {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}
        bounds = pairwise(accumulate(sizes.values(), initial=0))
        for part, (start, stop) in zip(sizes, bounds, strict=True):
            yield block + part + suffix, _Piece(name, slice(start, stop))
        if not sizes:
            yield name, _Piece(name)


def _key_rows(file: GgufFile, layer: int) -> int:
    heads = file[".attention.head_count"]
    counts = heads, file.get(".attention.head_count_kv", heads)
    heads, kv_heads = (each[layer] if isinstance(each, list) else each for each in counts)
    return file.shape(f"blk.{layer}.attn_output.weight")[1] // heads * kv_heads
