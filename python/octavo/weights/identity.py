"""Telling weights apart by their content, wherever their files lie and whatever they are called."""

import time
from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh3_128

from octavo.core.system.disk_cache import CacheEntry

_VERSION = 1
_CHUNK = 1 << 20
_SETTLED_SECONDS = (
    3  # A file system's clock may be too coarse to tell two writes within this apart.
)


def digest_of_files(paths: Iterable[Path]) -> str:
    """A digest of the files' contents. A large file is read only once while it is unchanged."""
    return xxh3_128(" ".join(map(_digest, paths)).encode()).hexdigest()


def _digest(path: Path) -> str:
    status = path.stat()
    if status.st_size <= _CHUNK:
        return xxh3_128(path.read_bytes()).hexdigest()
    # Unlike the time of modification, the time of change cannot be set back.
    version = str(path.resolve()), status.st_ino, status.st_size, status.st_ctime_ns
    record = CacheEntry("file-digests", _VERSION, (*version, status.st_mtime_ns), str, limit=4096)
    if known := record.read():
        return known
    digest, is_settled = xxh3_128(), time.time() - status.st_ctime > _SETTLED_SECONDS
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    if is_settled:
        record.write(digest.hexdigest())
    return digest.hexdigest()
