"""Checkpoints: tensors by name, from safetensors, .bin or GGUF files, or random ones."""

import pickle
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from re import Pattern
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from octavo.ops import Weight, dequantize
from octavo.weights.mapped_file import MappedFile
from octavo.weights.repository import LoadError, Repository, as_load_error

_FILE_NAMES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
_INDEX = ".index.json"

Readers = dict[str, Callable[[], Weight]]
"""Tensors by name, each read when it is called for."""


def file_names(load_format: str) -> list[str]:
    """The files in which `load_format` looks for a whole checkpoint, the preferred one first."""
    return [name for format, name in _FILE_NAMES.items() if load_format in ("auto", format)]


class Read(NamedTuple):
    """How a tensor that has been read is stored."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Checkpoint(ABC):
    """A model's stored tensors, by name."""

    is_dummy = False
    """If set, every name reads as a float tensor, and `peek` finds nothing."""
    paths: Sequence[Path] = ()
    """The files that hold the tensors. Their content is the identity of the weights."""

    @cached_property
    def reads(self) -> dict[str, Read]:
        """The float or integer tensors that have been read, since this was last cleared."""
        return {}

    @abstractmethod
    def read(self, name: str, *shape: int) -> Tensor:
        """A tensor that must exist and have this shape.

        It may be a view of the file: do not write to it, and copy what you keep.
        """

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> Weight:
        """A layer's `[rows, columns]` weight, quantised if the container itself quantises.

        `transposed` says that transformers stores it as `[columns, rows]`.
        """
        return self.read(name, columns, rows).T if transposed else self.read(name, rows, columns)

    def has(self, name: str) -> bool:
        return self.peek(name) is not None

    def tie(self, first: str, second: str) -> None:
        """Let `first` be read from files that store the two only as `second`."""
        return

    def differ(self, first: str, second: str) -> bool:
        """Whether both tensors are stored, and are not equal."""
        a, b = (self.peek(first), self.peek(second)) if self.has(second) else (None, None)
        return a is not None and b is not None and not torch.equal(a, b.to(a.dtype))

    @abstractmethod
    def peek(self, name: str) -> Tensor | None:
        """A tensor of any shape, if the files hold it. Peeking does not count as reading."""

    @abstractmethod
    def check_all_read(self, ignored: Pattern[str]) -> None:
        """Raise if the files hold a tensor that nothing read, other than `ignored` ones."""


def open_checkpoint(
    repository: Repository,
    dtype: torch.dtype,
    prefix: str,
    respelled: Mapping[str, str],
    device: torch.device,
) -> Checkpoint:
    """Download and open the weights.

    Files may leave `prefix` off the front of their names. `respelled` maps patterns in those names
    to the spelling that the model asks for.
    """
    if repository.options.load_format == "dummy":
        return _Dummy(dtype, device)
    if repository.gguf:
        gguf = _Gguf(str(repository), repository.gguf.tensors(), prefix)
        gguf.paths = repository.gguf.paths
        return gguf
    candidates = file_names(repository.options.load_format)
    # In transformers' order. Saving a model whole leaves the index of an earlier save behind.
    names = [each for name in candidates for each in (name, name + _INDEX)]
    if chosen := (repository.read_json("config.json") or {}).get("transformers_weights"):
        names = candidates = [_inside(repository, str(chosen), "config.json")]
    for name in names:
        if path := repository.find(name):
            paths = _shards(repository, name) if name.endswith(_INDEX) else [path]
            return Files(str(repository), paths, prefix, respelled)
    raise LoadError(
        f"{repository} has no {' or '.join(candidates)}, whole or sharded. If save_sharded_state "
        f'wrote it, pass load_format="sharded_state"; to run without weights, load_format="dummy".'
    )


def _inside(repository: Repository, name: str, source: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LoadError(f"{source} of {repository} names {name}, outside the model; mend it")
    return name


def _shards(repository: Repository, name: str) -> list[Path]:
    index = repository.read_json(name)
    if not isinstance(index.get("weight_map"), dict):
        raise LoadError(f"{name} of {repository} has no weight_map; download it again")
    paths = []
    for shard in sorted(set(map(str, index["weight_map"].values()))):
        if (path := repository.find(_inside(repository, shard, name))) is None:
            raise LoadError(f"{repository} lacks {shard}, which its index names; download it")
        paths.append(path)
    return paths


class _Listed(Checkpoint):
    """A checkpoint with a function that reads each tensor. It notes which have been read."""

    _settings = "config.json"
    """What describes the model, for errors."""

    def __init__(
        self, model: str, readers: Mapping[str, Callable[[], Weight]], prefix: str
    ) -> None:
        self._model = model
        self._prefix = prefix
        self._readers = dict(readers)
        self._unread = set(readers)

    def convert(self, conversion: Callable[[Readers], Readers]) -> None:
        """Replace the stored tensors with others that are made from them."""
        self._readers = conversion(self._readers)
        self._unread = set(self._readers)

    def read(self, name: str, *shape: int) -> Tensor:
        return dequantize(self._as_stored(name, shape))

    def has(self, name: str) -> bool:
        return name in self._readers or name.removeprefix(self._prefix) in self._readers

    def tie(self, first: str, second: str) -> None:
        if second in self._readers and not self.has(first):
            self._readers[first] = self._readers[second]

    def peek(self, name: str) -> Tensor | None:
        reader = self._readers.get(name) or self._readers.get(name.removeprefix(self._prefix))
        with as_load_error():
            return dequantize(reader()) if reader else None

    def check_all_read(self, ignored: Pattern[str]) -> None:
        if unused := sorted(name for name in self._unread if not ignored.search(name)):
            raise LoadError(
                f"{self._model} has {len(unused)} tensors that the model in its {self._settings} "
                f"does not use, such as {', '.join(unused[:3])}. Running without them would give "
                f"wrong answers; check that {self._settings} belongs to these weights."
            )

    def _as_stored(self, name: str, shape: tuple[int, ...]) -> Weight:
        stored = name if name in self._readers else name.removeprefix(self._prefix)
        if stored not in self._readers:
            raise LoadError(
                f"{self._model} has no tensor {name}. The checkpoint is incomplete, or "
                f"{self._settings} describes another model."
            )
        with as_load_error():
            weight = self._readers[stored]()
        if weight.shape != shape:
            raise LoadError(
                f"tensor {stored} of {self._model} has shape {list(weight.shape)}, but "
                f"{self._settings} implies {list(shape)}. The two must come from the same model."
            )
        self._unread.discard(stored)
        if isinstance(weight, Tensor):
            self.reads[name] = Read(shape, weight.dtype)
        return weight


class Files(_Listed):
    """A checkpoint in safetensors or .bin files."""

    def __init__(
        self, model: str, paths: list[Path], prefix: str, respelled: Mapping[str, str]
    ) -> None:
        readers = {name: reader for path in paths for name, reader in list_tensors(path)}
        for pattern, spelling in respelled.items():
            readers = {re.sub(pattern, spelling, name): each for name, each in readers.items()}
        super().__init__(model, readers, prefix)
        self.paths = paths


class _Gguf(_Listed):
    """A checkpoint in GGUF files, which store every matrix as `[rows, columns]`."""

    _settings = "GGUF metadata"

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> Weight:
        return self._as_stored(name, (rows, columns))


def list_tensors(path: Path) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    if path.stat().st_size < 1024 and b"git-lfs" in path.read_bytes():
        raise LoadError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    with _reading(path):
        if path.suffix == ".safetensors":
            file = MappedFile(path)
            yield from ((name, partial(file.read, name)) for name in file.names)
        else:
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
                raise LoadError(f"{path} must map names to tensors, as save_pretrained writes it")
            yield from ((name, tensor.detach) for name, tensor in state.items())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise LoadError(
            f"{path} holds more than tensors, and loading it could run code. "
            f"Use a safetensors copy of the model."
        ) from None
    except (SafetensorError, RuntimeError, OSError, EOFError) as error:
        raise LoadError(
            f"{path} is truncated or damaged ({error}). Delete it and download it again."
        ) from None


class _Dummy(Checkpoint):
    """Small random weights, the same for a name on every run."""

    is_dummy = True

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device

    def read(self, name: str, *shape: int) -> Tensor:
        self.reads[name] = Read(shape, self._dtype)
        # Generating billions of numbers would take minutes, so a prime number of them repeats.
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(65521, dtype=self._dtype).uniform_(-0.02, 0.02, generator=generator)
        size = torch.Size(shape).numel()
        return values.to(self._device).repeat(-(-size // len(values)))[:size].view(shape)

    def peek(self, name: str) -> Tensor | None:
        return None

    def check_all_read(self, ignored: Pattern[str]) -> None:
        pass
