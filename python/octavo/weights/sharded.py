"""Sharded checkpoints: what each rank's layers read, sharded and quantised but not packed.

A folder has a manifest and, for each rank, safetensors files. A dense weight is one tensor. A
quantised one is a tensor for each of its fields, named `module:field`, and the rest of its fields
as JSON in the file's metadata. 4-bit values lie two to a byte, the even column in the low half.
A mixed weight is its runs, named `module:0` and so on, and their heights as `module:runs`.
A rank's rows of a large table are a table of their own, in shards.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from octavo import ops
from octavo.ops.quant.weights import KINDS, MixedWeight, runs_of
from octavo.weights.checkpoint import Files
from octavo.weights.loader import ExpertMatrix, Loader
from octavo.weights.repository import LoadError, Repository
from octavo.weights.rounding import Scheme, quantize
from octavo.weights.shard_spec import WHOLE, ShardSpec
from octavo.weights.tables import Table, read_pieces
from octavo.weights.unstacked import Stacking

MANIFEST = "sharded_state.json"
FORMAT_VERSION = 3
"""Version 2 is the same without block weights, and version 1 without rotated ones either."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `sharded_state.json`."""

    format_version: int = FORMAT_VERSION
    tensor_parallel_size: int
    stages: list[int]
    """How many blocks each stage of the pipeline has."""
    quantization: str | None
    """The `quantization` option that the model was loaded with."""
    files: list[list[str]]
    """The names of each rank's files."""
    text_only: bool | None = None
    """Whether the model has a vision tower that was left out."""
    expert_parallel_size: int = 1
    """Among how many ranks each block's experts are divided."""
    fallback: bool | None = None
    """Whether transformers' modules ran the model. They read other tensors than a family does."""


def read_manifest(repository: Repository) -> Manifest:
    if (values := repository.read_json(MANIFEST)) is None:
        raise LoadError(
            f"{repository} has no {MANIFEST}, so LLM.save_sharded_state did not write it; "
            f'use load_format="auto"'
        )
    if (version := values.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise LoadError(
            f"{MANIFEST} of {repository} has format version {version}, and this Octavo reads "
            f"up to {FORMAT_VERSION}; upgrade Octavo, or save the model again"
        )
    try:
        manifest = msgspec.convert(values, Manifest)
        stage_size = max(manifest.tensor_parallel_size, manifest.expert_parallel_size)
        if len(manifest.files) != stage_size * len(manifest.stages):
            raise ValueError("it does not list the files of each rank")
    except ValueError as error:
        raise LoadError(f"{MANIFEST} of {repository} is damaged ({error}); save it again") from None
    return manifest


def shard_name(rank: int, part: int | str) -> str:
    return f"model-rank-{rank}-part-{part}.safetensors"


class ShardWriter:
    """A writer of one rank's files. It starts another after `part_bytes`, so it holds no more."""

    def __init__(self, folder: Path, rank: int, part_bytes: int) -> None:
        self._folder = folder
        self._rank = rank
        self._part_bytes = part_bytes
        self._parts = self._size = 0
        self._tensors: dict[str, Tensor] = {}
        self._metadata: dict[str, str] = {}

    def add(self, name: str, weight: ops.Weight) -> None:
        if isinstance(weight, MixedWeight):
            runs = runs_of(weight)
            self._metadata[f"{name}:runs"] = msgspec.json.encode(list(map(len, runs))).decode()
            for index, run in enumerate(runs):
                self.add(f"{name}:{index}", run)
            return
        if isinstance(weight, Tensor):
            tensors = {name: weight}
        else:
            parts = vars(weight.for_saving()) | {"kind": weight.kind}
            tensors = {f"{name}:{key}": v for key, v in parts.items() if isinstance(v, Tensor)}
            rest = {key: v for key, v in parts.items() if not isinstance(v, Tensor)}
            self._metadata[name] = msgspec.json.encode(rest).decode()
        for key, tensor in tensors.items():
            self._tensors[key] = tensor.cpu().clone(memory_format=torch.contiguous_format)
            self._size += tensor.nbytes
        if self._size >= self._part_bytes:
            self.flush()

    def flush(self) -> None:
        if self._tensors:
            path = self._folder / shard_name(self._rank, self._parts)
            try:
                save_file(self._tensors, path, self._metadata)
                path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes it private.
            except SafetensorError as error:
                raise OSError(
                    f"cannot write {path} ({error}); it needs a shared disk with room"
                ) from None
            self._parts += 1
        self._tensors, self._metadata, self._size = {}, {}, 0


@dataclass(frozen=True)
class Saving(Loader):
    """A loader that also hands everything that it reads to `keep`."""

    keep: Callable[[str, ops.Weight], None] = field(kw_only=True)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._kept(name, super().tensor(name, *shape))

    def linear(self, module: str, rows: int, columns: int, **options: Any) -> ops.Weight:
        return self._kept(module, super().linear(module, rows, columns, **options))

    def rows(self, module: str, chosen: tuple[int, ...], rows: int, columns: int) -> Tensor:
        return self._kept(f"{module}:rows{chosen}", super().rows(module, chosen, rows, columns))

    def integers(self, name: str, *shape: int) -> Tensor:
        return self._kept(name, super().integers(name, *shape))

    def table(self, name: str, rows: int, width: int, held: range) -> Table:
        """Gives no rows: what is being saved never runs, and there is no room for a second copy."""
        for number, piece in enumerate(read_pieces(self.checkpoint, name, rows, width, held)):
            for key, tensor in piece.as_stored(name, number).items():
                self.keep(key, tensor)
        return Table(torch.empty(0, width))

    def expert(self, name: str, index: int, matrix: Any, *shape: Any, **options: Any) -> ops.Weight:
        weight = super().expert(name, index, matrix, *shape, **options)
        return self._kept(f"{name}.{index}.{matrix}", weight)

    def kv_scales(self, attention: str, kv_heads: int) -> Tensor | None:
        scales = super().kv_scales(attention, kv_heads)
        return None if scales is None else self._kept(f"{attention}:kv_scales", scales)

    def _kept(self, name: str, weight: Any) -> Any:
        self.keep(name, weight)
        return weight


@dataclass(frozen=True)
class Saved(Loader):
    """A loader of one rank's part of a sharded checkpoint."""

    metadata: dict[str, str] = field(kw_only=True)

    @staticmethod
    def open(
        repository: Repository, rank: int, dtype: torch.dtype, device: torch.device
    ) -> "Saved":
        paths = []
        metadata: dict[str, str] = {}
        for name in read_manifest(repository).files[rank]:
            if (path := repository.find(name)) is None:
                raise LoadError(f"{repository} lacks {name}, which {MANIFEST} names; copy it too")
            paths.append(path)
        files = Files(str(repository), paths, "", {})
        for path in paths:
            with safe_open(path, "pt") as file:
                metadata |= file.metadata() or {}
        return Saved(files, dtype, device, metadata=metadata)

    def linear(
        self, module: str, rows: int, columns: int, *, shard: ShardSpec = WHOLE, **options: Any
    ) -> ops.Weight:
        rows, columns = shard.shape(rows, columns)
        first_column = shard.columns.start if shard.columns else 0
        try:
            runs = [
                self._run(name, (height, columns), first_column)
                for name, height in self._heights(module, rows).items()
            ]
        except LoadError:
            raise
        except (KeyError, ValueError) as error:
            raise LoadError(
                f"{module} in the sharded checkpoint is damaged, or config.json has changed "
                f"({error}); save the model again"
            ) from None
        return ops.concatenate([self._for_device(run, options.get("role")) for run in runs])

    def _heights(self, module: str, rows: int) -> dict[str, int]:
        """The names of a weight's runs, and how many rows each has."""
        if f"{module}:runs" not in self.metadata:
            return {module: rows}
        heights = msgspec.json.decode(self.metadata[f"{module}:runs"], type=list[int])
        if sum(heights) != rows:
            raise ValueError(f"its runs do not have {rows} rows")
        return {f"{module}:{index}": height for index, height in enumerate(heights)}

    def _run(self, name: str, shape: tuple[int, int], first_column: int) -> ops.Weight:
        if self.checkpoint.peek(f"{name}:values") is None:
            return self.matrix(name, *shape)
        return self._quantized(name).after_loading(shape, first_column)

    def _for_device(self, weight: ops.Weight, role: str | None) -> ops.Weight:
        if isinstance(weight, Tensor) or weight.runs_on_gpu or not ops.is_gpu(self.device):
            return weight.to(self.device)
        matrix = weight.dequantize()  # A CPU saved it.
        return self._placed(matrix if role == "head" else quantize(matrix, Scheme("int8")))

    def _quantized(self, module: str) -> ops.QuantizedWeight:
        saved = msgspec.json.decode(self.metadata[module], type=dict[str, Any])
        kind = KINDS[str(saved.pop("kind"))]
        for name in (each.name for each in fields(kind) if each.name not in saved):
            if (tensor := self.checkpoint.peek(f"{module}:{name}")) is None:
                raise ValueError(f"it has no {name}")
            saved[name] = self.checkpoint.read(f"{module}:{name}", *tensor.shape)
        return msgspec.convert(saved, kind)

    def rows(self, module: str, chosen: tuple[int, ...], rows: int, columns: int) -> Tensor:
        return self.matrix(f"{module}:rows{chosen}", len(chosen), columns)

    def table(self, name: str, rows: int, width: int, held: range) -> Table:
        return super().table(name, len(held), width, range(len(held)))

    def expert(
        self,
        name: str,
        index: int,
        matrix: ExpertMatrix,
        count: int,
        rows: int,
        columns: int,
        *,
        shard: ShardSpec,
        stacking: Stacking,
    ) -> ops.Weight:
        return self.linear(f"{name}.{index}.{matrix}", rows, columns, shard=shard)

    def kv_scales(self, attention: str, kv_heads: int) -> Tensor | None:
        name = f"{attention}:kv_scales"
        return None if self.checkpoint.peek(name) is None else self.vector(name, 2, kv_heads)
