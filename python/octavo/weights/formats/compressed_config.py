"""The config of compressed-tensors, and of SparseML before it: which layer has which scheme."""

from typing import Any, Literal

import msgspec

from octavo import ops
from octavo.core.validation import Positive
from octavo.weights.formats import fp4
from octavo.weights.formats.base import matches, parse, refused
from octavo.weights.formats.spellings import Spellings
from octavo.weights.rounding import Scheme

_Layout = Literal[
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "marlin-24",
    "dense",
    "mixed-precision",
    "fakequant",
]
_Strategy = Literal["tensor", "channel", "group", "tensor_group", "block", "token", "attn_head"]


class Arguments(msgspec.Struct):
    """How one kind of tensor is quantised: weights, activations or the KV cache."""

    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: _Strategy | None = None
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | str | None = None
    dynamic: bool | Literal["local"] = False
    actorder: bool | Literal["group", "dynamic", "weight", "static"] | None = None


class Group(msgspec.Struct):
    """An entry of `config_groups`: some layers, and how they are quantised."""

    targets: list[str]
    weights: Arguments | None = None
    input_activations: Arguments | None = None
    output_activations: Arguments | None = None
    format: _Layout | None = None


class Sparsity(msgspec.Struct):
    """The `sparsity_config`: how the zeros of pruned weights are left out."""

    format: Literal["dense", "sparse-bitmask", "sparse-24-bitmask"] = "dense"


class Config(msgspec.Struct):
    """The `quantization_config` of a compressed-tensors checkpoint."""

    format: _Layout | None = None
    config_groups: dict[str, Group] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: Arguments | None = None
    sparsity_config: Sparsity | None = None
    transform_config: dict[str, Any] | None = None

    @staticmethod
    def read(values: dict[str, Any]) -> "Config":
        config = parse(values, Config)
        if config.transform_config:
            raise refused("a model with rotations (transform_config)")
        if (cache := config.kv_cache_scheme) and (cache.type, cache.num_bits) != ("float", 8):
            raise refused(f"a kv_cache_scheme of {cache.num_bits}-bit {cache.type}")
        for group in (config.config_groups or {}).values():
            config.scheme_of(group)
        return config

    def group_of(self, names: Spellings) -> Group | None:
        """A module's group. Exact names come before patterns, and those before the class."""

        def rank(target: str, module: str) -> int:
            if target.startswith("re:"):
                return 2 * matches(target[3:], module)
            return 3 if target == module else int(target == "Linear")

        def best(group: Group) -> int:
            return max(
                (rank(target, name) for target in group.targets for name in names), default=0
            )

        group = max((self.config_groups or {}).values(), key=best, default=None)
        ignored = names.left_out(lambda name: any(rank(each, name) for each in self.ignore or ()))
        return group if group and best(group) and not ignored else None

    def scheme_of(self, group: Group) -> Scheme | None:
        if (weights := group.weights) is None:
            return None
        if (weights.type, weights.num_bits, weights.symmetric) == ("float", 4, True):
            return _four_bit_floats(weights)
        rows, size = _block(weights)
        inputs = None
        if given := group.input_activations:
            if (given.type, given.num_bits) != (weights.type, 8):
                raise refused(
                    f"{weights.type} weights with {given.num_bits}-bit {given.type} inputs"
                )
            inputs = ops.InputScaling(None if given.dynamic else 1.0, symmetric=given.symmetric)
        if weights.type == "float":
            if not weights.symmetric:
                raise refused("asymmetric float weights")
            return Scheme("fp8", 8, size, rows, inputs=inputs)
        if inputs and weights.num_bits == 8 and weights.symmetric and size is None:
            return Scheme("int8", inputs=inputs)
        # No kernel pairs these with 8-bit inputs, so the inputs stay as exact as they come.
        sparse = (group.format or self.format) == "marlin-24"
        return Scheme("grouped", weights.num_bits, size, rows, weights.symmetric, sparse)


def _four_bit_floats(weights: Arguments) -> Scheme:
    schemes = {size: scheme for scheme, size in fp4.GROUP_SIZES.items()}
    if weights.group_size not in schemes:
        raise refused(f"4-bit floats with group_size {weights.group_size}")
    return schemes[weights.group_size]


def _block(weights: Arguments) -> tuple[int, int | None]:
    """The rows and columns that share a scale. One for the whole tensor counts as one a row."""
    size = weights.group_size or 0
    if weights.strategy in ("tensor", "channel") or (weights.strategy is None and size <= 0):
        return 1, None
    if weights.strategy in ("group", None) and size > 0:
        return 1, size
    if weights.strategy == "block" and (block := weights.block_structure):
        if isinstance(block, str):
            return parse(
                [int(n) if n.isdecimal() else n for n in block.split("x")],
                tuple[Positive, Positive],
            )
        return block
    raise refused(f"the weight strategy {weights.strategy!r} with group_size {weights.group_size}")
