"""Small results that are kept between runs. Losing one costs only the time to work it out again."""

import hashlib
import os
import uuid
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


class CacheEntry(Generic[T]):
    """A JSON file that is named for its format's version, and for all that its value depends on."""

    def __init__(self, topic: str, version: int, depends_on: object, kind: type[T]) -> None:
        digest = hashlib.sha256(msgspec.json.encode(depends_on)).hexdigest()[:32]
        self._path = cache_folder() / topic / f"v{version}-{digest}.json"
        self._kind = kind

    def read(self) -> T | None:
        """The value, or None if its file is absent or damaged."""
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=self._kind)
        return None

    def write(self, value: T) -> None:
        keep(self._path, msgspec.json.encode(value))
