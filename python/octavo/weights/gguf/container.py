"""Parsing the start of a GGUF file, with the format's own library.

Importing the library and parsing a vocabulary take time, so only a first start imports this module.
"""

import struct
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import gguf
import numpy as np

from octavo.weights.gguf.errors import GgufError, cut_off, damaged

_LENGTH = struct.Struct("<Q")
_DAMAGE = ValueError, KeyError, IndexError, OverflowError, RecursionError


class TensorInfo(NamedTuple):
    """A tensor's entry. The shape is torch's, outermost first."""

    name: str
    type: str
    shape: tuple[int, ...]
    start: int


class Container(NamedTuple):
    """All that precedes the tensors' data."""

    length: int
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def parse(file: IO[bytes], name: object) -> Container:
    """Read an open file, which may end where its tensors' data begins. `name` is for errors."""
    try:
        reader = _Reader(file)  # type: ignore[arg-type]
        if reader.byte_order != "I":
            raise GgufError(f"{name} is big-endian; use the little-endian file of the model")
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except EOFError:
        raise cut_off(name, "within its metadata") from None
    except _DAMAGE as error:
        raise damaged(name, error) from None
    return Container(int(reader.data_offset), metadata, reader.infos)


def architecture_in(opening: bytes) -> str | None:
    """The architecture, if the first bytes of a file reach it. Writers put it first."""
    reader = _Reader.__new__(_Reader)  # So that what it has read outlasts its failure.
    with TemporaryFile() as file, suppress(EOFError, *_DAMAGE):
        file.write(opening)
        _Reader.__init__(reader, file)  # type: ignore[arg-type]
    field = vars(reader).get("fields", {}).get("general.architecture")
    return field and str(_value(field))


class _Array(NamedTuple):
    """Stands in a field's parts for a whole array."""

    values: list[Any]
    nbytes: int


class _Reader(gguf.GGUFReader):
    """The library's reader, made to notice the end of a file, and to take arrays whole.

    It would make several numpy views for each element: half a minute for a large vocabulary.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY and self.byte_order == "I":
            kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
            count = int(self._get(orig_offs + 4, np.uint64)[0])
            if kind != gguf.GGUFValueType.ARRAY:
                array = self._array(kind, orig_offs + 12, count)
                return 12 + array.nbytes, [array], [0], [gguf.GGUFValueType.ARRAY, kind]
        return super()._get_field_parts(orig_offs, raw_type)

    def _array(self, kind: gguf.GGUFValueType, start: int, count: int) -> _Array:
        if kind != gguf.GGUFValueType.STRING:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            return _Array(numbers.tolist(), numbers.nbytes)
        data, texts, end = self.data.data, [], start
        try:
            for _ in range(count):
                first = end + _LENGTH.size
                end = first + _LENGTH.unpack_from(data, end)[0]
                if end > len(data):
                    raise EOFError
                texts.append(str(data[first:end], "utf-8", "replace"))
        except struct.error:
            raise EOFError from None
        return _Array(texts, end - start)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Only list them: the library would fail on an unknown type without naming the tensor."""
        types = {each.value: each.name for each in gguf.GGMLQuantizationType}
        self.infos = []
        for field in fields:
            dimensions, (code,), (offset,) = (part.tolist() for part in field.parts[-3:])
            kind, start = types.get(code, f"number {code}"), int(start_offs) + offset
            self.infos.append(TensorInfo(field.name, kind, tuple(reversed(dimensions)), start))


def _value(field: gguf.ReaderField) -> Any:
    parts: list[Any] = field.parts
    last = parts[-1]
    if isinstance(last, _Array) and len(field.types) == 2:
        return last.values
    if field.types[0] == gguf.GGUFValueType.ARRAY:
        return [part.values for part in parts if isinstance(part, _Array)]
    if field.types[0] == gguf.GGUFValueType.STRING:
        return last.tobytes().decode(errors="replace")
    if field.types[0] == gguf.GGUFValueType.FLOAT32:
        return float(str(last[0]))  # 1e-05 as the config had it, not 9.99999974e-06.
    return field.contents()
