"""The folder on disk, and its budget, which every process that uses the folder keeps together.

    kv_offloading_dir/octavo-prefixes/
        used                       the bytes that the entries take, and the lock
        IDENTITY/KE/KEY.PART       an entry, whose time of modification is that of its last use

There is no index to go stale: the count in `used` is made anew from the files at each scan.
"""

import errno
import fcntl
import heapq
import os
import shutil
import stat
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_NAME = "octavo-prefixes"
_BLOCK = 4096
_LEFT_FREE = 1 << 30  # On the disk, for other programs; at most a twentieth of it.


class _File(NamedTuple):
    last_use: int
    path: str
    size: int


class Folder:
    """Makes room for files, by deleting the least recently used. One thread at a time may."""

    def __init__(self, parent: Path, budget: int) -> None:
        self.path = parent / _NAME
        self._budget = budget
        self._oldest: deque[_File] | None = None  # As of the last scan.
        try:
            os.close(self._open_ledger())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # There may be room later.
                raise

    def reserve(self, path: Path, size: int, last_use: int) -> bool:
        """Make room for a file, and create it as a hole, so that any scan counts it.

        Returns False if only files that were used later could make way.
        """
        needed = _on_disk(size)
        with self._locked() as ledger:
            counted = os.pread(ledger, 32, 0).strip()
            used = int(counted) if counted.isdigit() and self._oldest is not None else self._scan()
            disk = shutil.disk_usage(self.path)
            is_full = disk.free - needed < min(_LEFT_FREE, disk.total // 20)
            limit = min(self._budget, used) if is_full else self._budget
            try:
                if needed > limit:
                    cause = "its disk is full" if is_full else "kv_offloading_disk_size is too low"
                    raise OSError(errno.ENOSPC, cause)
                while used + needed > limit:
                    if not self._oldest:
                        used = self._scan()
                    elif last_use < self._oldest[0].last_use <= time.time_ns():
                        return False
                    else:
                        used -= self._delete(self._oldest.popleft())
                _create(path, size)
                used += needed
            finally:
                os.pwrite(ledger, b"%20d" % max(used, 0), 0)
        return True

    def delete(self, subfolder: Path) -> None:
        with self._locked() as ledger:
            with suppress(FileNotFoundError):
                shutil.rmtree(subfolder)
            os.ftruncate(ledger, 0)  # The next to write counts again.

    @contextmanager
    def _locked(self) -> Iterator[int]:
        ledger = self._open_ledger()
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            os.close(ledger)

    def _open_ledger(self) -> int:
        """Open the file of the count. The folder is made again if someone has deleted it."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        status = self.path.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EPERM, f"{_NAME} in it is a link, or belongs to another user")
        if status.st_mode & 0o077:
            self.path.chmod(0o700)
        return os.open(self.path / "used", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def _scan(self) -> int:
        """List the files that go next, and return the size of all."""
        files = list(_files(str(self.path), depth=2))
        self._oldest = deque(heapq.nsmallest(len(files) // 4 + 64, files))
        return sum(file.size for file in files)

    def _delete(self, file: _File) -> int:
        """Delete a file unless it has been used since the scan. Returns the bytes freed."""
        path = Path(file.path)
        with suppress(FileNotFoundError):
            if path.lstat().st_mtime_ns == file.last_use:
                path.unlink()
                with suppress(OSError):  # Unless they hold more.
                    path.parent.rmdir()
                    path.parent.parent.rmdir()
                return file.size
        return 0


def _files(folder: str, depth: int) -> Iterator[_File]:
    """The files so many folders down. No link is followed."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files(entry.path, depth - 1) if depth else ()
            elif not depth:
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield _File(status.st_mtime_ns, entry.path, _on_disk(status.st_size))


def _create(path: Path, size: int) -> None:
    for folder in path.parent.parent, path.parent:
        folder.mkdir(0o700, exist_ok=True)
    path.touch(0o600)
    os.truncate(path, size)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
