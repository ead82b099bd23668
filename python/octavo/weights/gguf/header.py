"""The header of one GGUF file: its settings and its list of tensors, kept between starts."""

import hashlib
import math
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import torch
from msgspec import Struct

from octavo.core.system.disk_cache import CacheEntry
from octavo.ops import BLOCK_TYPES
from octavo.weights.gguf.errors import GgufError, cut_off, damaged
from octavo.weights.gguf.tokens import added_tokens

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_VERSION = 2
_KEPT_HEADERS = 256
_OPENING = 1 << 16
_SIZES = {name: (1, dtype.itemsize) for name, dtype in FLOAT_TYPES.items()} | BLOCK_TYPES
_VOCABULARY = "tokens", "token_type", "scores", "merges", "precompiled_charsmap"
_BULKY = {"tokenizer.huggingface.json", *(f"tokenizer.ggml.{key}" for key in _VOCABULARY)}


class Stored(Struct, frozen=True, array_like=True):
    """A tensor in a file. The shape is torch's, outermost first."""

    type: str
    shape: tuple[int, ...]
    start: int

    @property
    def nbytes(self) -> int:
        weights, size = _SIZES[self.type]
        return math.prod(self.shape) // weights * size


class Header(Struct, frozen=True):
    """What a file says before its tensors' data, but for the bulk of its vocabulary."""

    length: int
    digest: str
    """Of the file's first `length` bytes."""
    metadata: dict[str, Any]
    tensors: dict[str, Stored]
    added_tokens: dict[str, int]
    """The ids of the control and the user-defined tokens."""


def read_header(path: Path) -> Header:
    """The header of a file that is whole, and has only types that Octavo reads."""
    try:
        status = path.stat()
        header = _header(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise GgufError(f"cannot read {path} ({error.strerror}); check the path") from None
    _check_tensors(header, path, status.st_size)
    return header


def whole_metadata(header: bytes, name: object) -> dict[str, Any]:
    """The metadata in the bytes of a header, with the vocabulary."""
    from octavo.weights.gguf.container import parse

    with TemporaryFile() as file:  # The library maps what it reads.
        file.write(header)
        return parse(file, name).metadata


@lru_cache(maxsize=64)
def _header(path: Path, identity: tuple[int, ...]) -> Header:
    with path.open("rb") as file:
        opening = file.read(_OPENING)
        _check_magic(opening, path)
        # How long the header is, only an entry can say. So it is found by less, and then checked.
        key = identity[1], hashlib.sha256(opening).hexdigest()
        entry = CacheEntry("gguf", _VERSION, key, Header, _KEPT_HEADERS)
        header = entry.read()
        if header is None or header.digest != _digest(file, header.length):
            header = _parsed(file, path)
            _check_tensors(header, path, identity[1])  # A later library may know more types.
            entry.write(header)
        return header


def _parsed(file: IO[bytes], path: Path) -> Header:
    from octavo.weights.gguf.container import parse

    length, metadata, infos = parse(file, path)
    tensors = {each.name: Stored(each.type, each.shape, each.start) for each in infos}
    if len(tensors) < len(infos):
        raise damaged(path, "two tensors have one name")
    small = {key: value for key, value in metadata.items() if key not in _BULKY}
    return Header(length, _digest(file, length), small, tensors, added_tokens(metadata))


def _digest(file: IO[bytes], length: int) -> str:
    file.seek(0)
    return hashlib.sha256(file.read(length)).hexdigest()


def _check_magic(opening: bytes, path: Path) -> None:
    if len(opening) < 1024 and b"git-lfs" in opening:
        raise GgufError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if b"GGUF".startswith(opening):
        raise cut_off(path, f"after {len(opening)} bytes")
    if not opening.startswith(b"GGUF"):
        raise GgufError(f"{path} is not a GGUF file; name one, or the folder of a model")
    if opening[4:8] == b"\1\0\0\0":
        raise GgufError(f"{path} has version 1 of GGUF, from 2023; use a newer file of the model")


def _check_tensors(header: Header, path: Path, size: int) -> None:
    for name, stored in header.tensors.items():
        if stored.type not in _SIZES:
            raise GgufError(
                f"tensor {name} of {path} has the type {stored.type}, which Octavo does not read. "
                f"Use another quantisation of the model, such as Q4_K_M."
            )
        if not stored.shape or stored.shape[-1] % _SIZES[stored.type][0]:
            raise damaged(path, f"{name} is no whole number of {stored.type} blocks wide")
    needed = max((each.start + each.nbytes for each in header.tensors.values()), default=0)
    if needed > size:
        raise cut_off(path, f"after {size:,} of its {needed:,} bytes")
