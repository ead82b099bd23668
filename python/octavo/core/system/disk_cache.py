"""Small results that are kept between runs. Losing one costs only the time to work it out again."""

import hashlib
import os
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("OCTAVO_CACHE_DIR") or f"{home}/octavo"))  # noqa: PTH111


def keep(path: Path, content: bytes) -> None:
    """Write a cache's file atomically. If the folder cannot be written, nothing is kept."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        if path.is_file() and path.read_bytes() == content:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class _Checked(msgspec.Struct):
    crc32: int
    value: msgspec.Raw


def _encoded(value: object) -> bytes:
    encoded = msgspec.json.encode(value)
    return msgspec.json.encode(_Checked(zlib.crc32(encoded), msgspec.Raw(encoded)))


class CacheEntry(Generic[T]):
    """A JSON file that is named for its format's version, and for all that its value depends on.

    With a `limit`, only that many of a topic's entries are kept: those written last.
    """

    def __init__(
        self, topic: str, version: int, depends_on: object, kind: type[T], limit: int | None = None
    ) -> None:
        digest = hashlib.sha256(msgspec.json.encode(depends_on)).hexdigest()[:32]
        self._path = cache_folder() / topic / f"v{version}-{digest}.json"
        self._kind = kind
        self._limit = limit

    def read(self) -> T | None:
        """The value, or None if its file is absent or damaged."""
        with suppress(OSError, ValueError, msgspec.DecodeError):
            kept = msgspec.json.decode(self._path.read_bytes(), type=_Checked)
            if zlib.crc32(memoryview(kept.value)) == kept.crc32:
                return msgspec.json.decode(kept.value, type=self._kind)
        return None

    def settle(self, value: T) -> T | None:
        """Write `value`, unless another process has been first, and read the entry back."""
        draft = self._path.with_name(f".{uuid.uuid4().hex}")
        keep(draft, _encoded(value))
        with suppress(OSError):  # Unlike a rename, a link replaces nothing.
            self._path.hardlink_to(draft)
        with suppress(OSError):
            draft.unlink()
        if self.read() is None:  # The file is damaged, or its file system has no links.
            self.write(value)
        return self.read()

    def write(self, value: T) -> None:
        is_new = not os.path.exists(self._path)  # noqa: PTH110
        keep(self._path, _encoded(value))
        if is_new and self._limit:
            with suppress(OSError):  # Another process may be doing the same.
                entries = sorted(self._path.parent.glob("v*.json"), key=os.path.getmtime)
                for path in entries[: -self._limit]:
                    path.unlink()
