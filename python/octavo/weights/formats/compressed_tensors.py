"""compressed-tensors: W8A8, FP8, 4-bit floats, packed integers and sparse bitmasks, in any mix."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo import ops
from octavo.weights.formats import fp4, marlin24
from octavo.weights.formats.base import FLOATS, Format, Module, grouped, unpack, word_count
from octavo.weights.formats.compressed_config import Arguments, Config, Group
from octavo.weights.formats.fp8 import fp8_weight
from octavo.weights.rounding import Scheme

_VALUE_TYPES = *FLOATS, torch.int8, torch.float8_e4m3fn


class CompressedTensors(Format):
    """`quant_method: compressed-tensors`, in which each group of layers has its own scheme."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._config = Config.read(values)

    def scheme(self, module: str) -> Scheme | None:
        group = self._group_of(module)
        return self._config.scheme_of(group) if group else None

    def read(self, module: Module) -> ops.Weight | None:
        weight: ops.QuantizedWeight
        if module.has("weight_packed"):
            weight = self._packed(module, self.scheme_of(module, "weight_packed"))
        else:
            expanded = _expand_bitmask(module)
            stored = module.peek("weight") if expanded is None else expanded
            if stored.dtype in FLOATS and not module.has("weight_scale"):
                return expanded
            if expanded is None:
                stored = module.read("weight", _VALUE_TYPES, module.rows, module.columns)
            weight = self._unpacked(module, stored, self.scheme_of(module, "weight"))

        group = self._group_of(module.name)
        inputs = _inputs(module, group.input_activations if group else None)
        if isinstance(weight, ops.Int8Weight | ops.Fp8Weight) and inputs:
            return replace(weight, inputs=inputs)
        return weight

    def _group_of(self, module: str) -> Group | None:
        return self._config.group_of(self.names_of(module))

    def _packed(self, module: Module, scheme: Scheme) -> ops.QuantizedWeight:
        if scheme.kind == "fp8":
            raise module.error("weight_packed", "holds integers, but the config says float")
        if scheme.kind == "blocks":
            module.skip("input_global_scale")
            if scheme == fp4.MXFP4:
                return fp4.read_mxfp4(module, "weight_packed")
            factor = 1 / module.divisors("weight_global_scale")
            return fp4.read_nvfp4(module, "weight_packed", factor)
        if scheme.sparse:
            return marlin24.read(module, scheme, "weight_packed", "meta", "scale_packed")
        _check_shape(module, "weight_shape")
        words = module.words("weight_packed", module.rows, word_count(module.columns, scheme.bits))
        scales = module.row_scales("weight_scale", scheme)
        codes = unpack(words, scheme.bits, module.columns)
        zeros = _zeros(module, scheme, scales)
        return _integers(codes, scales, zeros, scheme, self._group_index(module, scheme))

    def _unpacked(self, module: Module, values: Tensor, scheme: Scheme) -> ops.QuantizedWeight:
        if scheme.kind == "blocks":
            raise module.error("weight", "is not packed, as 4-bit floats must be")
        dtype = torch.float8_e4m3fn if scheme.kind == "fp8" else torch.int8
        scales = module.row_scales("weight_scale", scheme)
        zeros, index = _zeros(module, scheme, scales), self._group_index(module, scheme)
        middle = 2 ** (scheme.bits - 1)
        if values.dtype in FLOATS:  # Calibrated, but saved before it was rounded.
            size = scheme.group_size_in(module.columns)
            groups = torch.arange(module.columns) // size if index is None else index
            values = (values / scales[:, groups]).nan_to_num_()
            if scheme.kind == "fp8":
                values = values.clamp_(-448, 448).to(dtype)
            else:
                values += 0 if zeros is None else zeros[:, groups].float() - middle
                values = values.round_().clamp_(-middle, middle - 1).to(dtype)
        if values.dtype != dtype:
            raise module.error("weight", f"is {values.dtype}, not {dtype}")
        if scheme.kind == "fp8":
            return fp8_weight(module, values, "weight_scale", scheme)
        codes = values.view(torch.uint8) + middle
        if int(codes.max()) >= 2 * middle:
            raise module.error("weight", f"does not fit in {scheme.bits} bits")
        return _integers(codes, scales, zeros, scheme, index)

    def _group_index(self, module: Module, scheme: Scheme) -> Tensor | None:
        group = self._group_of(module.name)
        if group and group.weights and group.weights.actorder in (True, "group", "dynamic"):
            module.peek("weight_g_idx")  # Act-order weights cannot be read without it.
        if scheme.kind != "grouped":
            return None
        return module.group_index("weight_g_idx", scheme.group_size_in(module.columns))


def _integers(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme, index: Tensor | None
) -> ops.QuantizedWeight:
    if scheme.kind == "int8":
        return ops.Int8Weight((codes ^ 128).view(torch.int8), scales, codes.shape[1])
    return grouped(codes, scales, zeros, scheme, index)


def _zeros(module: Module, scheme: Scheme, scales: Tensor) -> Tensor | None:
    name, groups = "weight_zero_point", scales.shape[1]
    if scheme.symmetric:
        if not module.drop_zeros(name):
            raise module.error(name, "is not zero, but the config says symmetric")
        return None
    stored = module.peek(name)
    if stored.dtype == torch.int32:
        words = module.words(name, word_count(module.rows, scheme.bits), groups)
        return unpack(words.T, scheme.bits, module.rows).T
    shape = stored.shape if stored.numel() == groups == 1 else scales.shape
    zeros = module.read(name, [torch.int8], *shape).view(torch.uint8) + 2 ** (scheme.bits - 1)
    return zeros.expand_as(scales)


def _inputs(module: Module, arguments: Arguments | None) -> ops.InputScaling | None:
    name = "input_zero_point"
    if arguments is None:
        return None
    if arguments.dynamic:
        return ops.InputScaling(symmetric=arguments.symmetric)
    scale = float(module.divisors("input_scale"))
    if arguments.symmetric:
        if not module.drop_zeros(name):
            raise module.error(name, "is not zero, but the config says symmetric")
        return ops.InputScaling(scale)
    shape = [1] if module.peek(name).dim() else []
    return ops.InputScaling(scale, int(module.read(name, [torch.int8], *shape)), symmetric=False)


def _expand_bitmask(module: Module) -> Tensor | None:
    """The dense form of a weight that is stored as its non-zeros, 2:4 or unstructured."""
    prefix = next((p for p in ("", "weight.") if module.has(f"{p}compressed")), None)
    if prefix is None:
        return None
    rows, columns = module.rows, module.columns
    _check_shape(module, f"{prefix}shape")
    bits = module.read(f"{prefix}bitmask", [torch.uint8], rows, -(-columns // 8))
    mask = (
        (bits[..., None] >> torch.arange(8, dtype=torch.uint8) & 1).flatten(1)[:, :columns].bool()
    )
    counts, shape = mask.sum(1), [rows, columns // 2]
    if module.has(f"{prefix}row_offsets"):
        offsets = module.read(f"{prefix}row_offsets", [torch.int64], rows)
        agrees, shape = torch.equal(offsets, counts.cumsum(0) - counts), [int(counts.sum())]
    else:
        agrees = bool((counts == columns // 2).all())
    if not agrees:
        raise module.error(f"{prefix}bitmask", "does not mark as many values as each row has")
    kept = module.read(f"{prefix}compressed", _VALUE_TYPES, *shape)
    raw = kept.view(torch.uint8) if kept.itemsize == 1 else kept  # torch cannot scatter FP8.
    return raw.new_zeros(rows, columns).masked_scatter_(mask, raw).view(kept.dtype)


def _check_shape(module: Module, suffix: str) -> None:
    stored = module.read(suffix, [torch.int64, torch.int32], *module.peek(suffix).shape)
    if stored.flatten().tolist() != [module.rows, module.columns]:
        raise module.error(suffix, f"is not [{module.rows}, {module.columns}]")
