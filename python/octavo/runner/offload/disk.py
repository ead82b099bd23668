"""The tier on disk: a file for each entry.

A file is the entry's bytes, then `MAGIC`, then a 128-bit XXH3 of its identity, its name and those
bytes. So one that is torn, damaged, misplaced or another version's fails the check, and nothing
need ever be synced.
"""

import hashlib
import os
import secrets
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

from octavo.core.transfers import STATE, Name
from octavo.runner.offload.copiers import Bytes
from octavo.runner.offload.folder import Folder

MAGIC = b"octavo prefix 1\n"
"""Raise its number when the format changes."""

_TRAILER = len(MAGIC) + 16


class DiskTier:
    """The entries of one identity in a folder. Only one thread may write or clear."""

    def __init__(self, folder: Folder, identity: str, entry_bytes: Mapping[int, int]) -> None:
        self._folder = folder
        self._identity = hashlib.sha256(MAGIC + identity.encode()).digest()
        self._path = folder.path / self._identity.hex()[:32]
        self._entry_bytes = entry_bytes

    def has(self, name: Name) -> bool:
        try:
            status = os.lstat(self._file(name))
        except OSError:
            return False
        size = self._entry_bytes[name[1]] + _TRAILER
        return stat.S_ISREG(status.st_mode) and status.st_size == size

    def touch(self, name: Name, last_use: int) -> bool:
        """Note when an entry was used, in nanoseconds. Returns whether it is here."""
        with suppress(OSError):
            if self.has(name):
                os.utime(self._file(name), ns=(last_use, last_use))
                return True
        return False

    def read(self, name: Name, row: Bytes) -> None:
        """Fill a row with an entry, or raise `OSError`. A damaged file is deleted."""
        path, trailer = self._file(name), bytearray(_TRAILER + 1)
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            size = os.readv(file, [row.data, trailer])
        finally:
            os.close(file)
        if size != len(row) + _TRAILER or trailer[:_TRAILER] != self._trailer(name, row):
            Path(path).unlink(missing_ok=True)
            raise OSError(f"{path} is damaged")

    def write(self, name: Name, row: Bytes, last_use: int) -> bool:
        """Write an entry, or raise `OSError`. False if the room is all taken by later ones."""
        draft = Path(f"{self._file(name)}.{secrets.token_hex(8)}")
        try:
            if not self._folder.reserve(draft, len(row) + _TRAILER, last_use):
                return False
            with draft.open("r+b") as file:
                file.write(row.data)
                file.write(self._trailer(name, row))
            os.utime(draft, ns=(last_use, last_use))
            draft.replace(self._file(name))
        except FileNotFoundError:  # Another process has needed the room, or has cleared the tier.
            return False
        finally:
            draft.unlink(missing_ok=True)
        return True

    def clear(self) -> None:
        self._folder.delete(self._path)

    def _file(self, name: Name) -> str:
        key, part = name[0].hex(), "state" if name[1] == STATE else name[1]
        return f"{self._path}/{key[:2]}/{key}.{part}"

    def _trailer(self, name: Name, row: Bytes) -> bytes:
        checksum = xxh3_128(b"%b%b%d " % (self._identity, *name))
        checksum.update(row.data)
        return MAGIC + checksum.digest()
