"""The interface of a checkpoint format, and the checked access to tensors that formats use."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from octavo import ops
from octavo.weights.checkpoint import Checkpoint
from octavo.weights.formats.spellings import Spellings
from octavo.weights.repository import LoadError
from octavo.weights.rounding import Scheme

T = TypeVar("T")

FLOATS = torch.float32, torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Module:
    """The tensors of one module of a checkpoint, whose dense weight is `[rows, columns]`."""

    checkpoint: Checkpoint
    name: str
    rows: int = 1
    columns: int = 1

    def has(self, suffix: str) -> bool:
        return self.checkpoint.peek(f"{self.name}.{suffix}") is not None

    def peek(self, suffix: str) -> Tensor:
        """A tensor to learn the dtype or shape of, where a format allows several."""
        tensor = self.checkpoint.peek(f"{self.name}.{suffix}")
        # Reading one that is missing raises the error that names it.
        return self.read(suffix, FLOATS) if tensor is None else tensor

    def read(self, suffix: str, dtypes: Iterable[torch.dtype], *shape: int) -> Tensor:
        tensor = self.checkpoint.read(f"{self.name}.{suffix}", *shape)
        if tensor.dtype not in dtypes:
            raise self.error(suffix, f"is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        return tensor

    def words(self, suffix: str, *shape: int) -> Tensor:
        return self.read(suffix, [torch.int32], *shape)

    def scales(self, suffix: str, *shape: int) -> Tensor:
        """Scales in float32. A single scale may be stored with any rank."""
        stored = self.peek(suffix)
        single = stored.numel() == 1 == torch.Size(shape).numel()
        dtypes = *FLOATS, torch.float8_e8m0fnu
        scales = self.read(suffix, dtypes, *(stored.shape if single else shape)).float()
        if not scales.isfinite().all():
            raise self.error(suffix, "holds a scale that is not finite")
        return scales.reshape(shape)

    def divisors(self, suffix: str, *shape: int) -> Tensor:
        """Scales that values are divided by as the model runs."""
        scales = self.scales(suffix, *shape)
        if (scales <= 0).any():
            raise self.error(suffix, "holds a scale that is not positive")
        return scales

    def row_scales(self, suffix: str, scheme: Scheme) -> Tensor:
        """`[rows, groups]`, from one scale for the tensor, or one for each row, group or block."""
        groups = -(-self.columns // scheme.group_size_in(self.columns))
        if groups == 1 and scheme.block_rows == 1 and self.peek(suffix).numel() == 1:
            return self.scales(suffix, 1, 1).expand(self.rows, 1)
        scales = self.scales(suffix, -(-self.rows // scheme.block_rows), groups)
        return scales.repeat_interleave(scheme.block_rows, 0)[: self.rows]

    def group_index(self, suffix: str, group_size: int) -> Tensor | None:
        """The group of each column, if the module has them out of order."""
        if not self.has(suffix):
            return None
        index = self.read(suffix, [torch.int32, torch.int64], self.columns).long()
        natural = torch.arange(self.columns) // group_size
        if index.min() < 0 or index.max() > natural[-1] or index.bincount().max() > group_size:
            raise self.error(suffix, f"does not put the columns in groups of {group_size}")
        return None if torch.equal(index, natural) else index

    def drop_zeros(self, suffix: str) -> bool:
        """Accept a tensor that is all zeros, as old writers left behind. False if it is not."""
        if not self.has(suffix):
            return True
        if zero := not self.peek(suffix).float().any():
            self.skip(suffix)
        return zero

    def skip(self, suffix: str) -> None:
        """Accept a tensor that the module may have, and that no kernel needs."""
        if self.has(suffix):
            stored = self.peek(suffix)
            self.read(suffix, [stored.dtype], *stored.shape)

    def error(self, suffix: str, problem: str) -> LoadError:
        return LoadError(
            f"tensor {self.name}.{suffix} {problem}. The checkpoint is damaged, or its "
            f"quantization_config describes other weights."
        )


class Format(ABC):
    """A reader of one family of quantised checkpoints into the canonical weights."""

    model_type = ""
    covers_every_role = False
    """Whether `scheme` also knows of embeddings, heads and routers, which most leave as floats."""

    def names_of(self, module: str) -> Spellings:
        """All the names that the config may have for a module."""
        return Spellings(module, self.model_type)

    @abstractmethod
    def scheme(self, module: str) -> Scheme | None:
        """How the config says that a linear layer is quantised, if it is."""

    @abstractmethod
    def read(self, module: Module) -> ops.Weight | None:
        """The module's weight, or None if it is stored as ordinary floats."""

    def scheme_of(self, module: Module, suffix: str) -> Scheme:
        """The scheme of a module that its tensor `suffix` shows to be quantised."""
        if (scheme := self.scheme(module.name)) is None:
            raise module.error(suffix, "is quantised, but the config leaves this layer out")
        return scheme


def parse(values: Any, schema: type[T]) -> T:
    """Check a config. Unknown keys are ignored, since writers add many."""
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        raise refused(f"the checkpoint's quantization_config ({error})") from None


def refused(what: str) -> LoadError:
    return LoadError(
        f"{what} is not a scheme that Octavo reads; docs/guide/quantization.md lists those. "
        f'Use one of them, or the 16-bit checkpoint with quantization="int8", "int4" or "fp8".'
    )


def matches(pattern: str, name: str) -> bool:
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise refused(f"the pattern {pattern!r} in quantization_config ({error})") from None


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields, lowest first, of each row of int32 words."""
    fields = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-1).flatten(1)
    return fields[:, :count]


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def grouped(
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    scheme: Scheme,
    index: Tensor | None = None,
) -> ops.GroupedWeight:
    """A grouped weight. Zero points that are all in the middle are dropped, as that is faster."""
    if scheme.symmetric and zeros is not None and (zeros == 2 ** (scheme.bits - 1)).all():
        zeros = None
    size = scheme.group_size_in(values.shape[1])
    return ops.GroupedWeight(values, scales, size, scheme.bits, zeros, index, scheme.sparse)
