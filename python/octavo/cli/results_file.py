"""The output of `octavo run-batch`. No result that it holds is ever overwritten."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from octavo.core.system.files import FileError, json_lines, reading, writing

_OPENING = b'{"id":"batch_req_'


class _Response(msgspec.Struct):
    status_code: int


class _Result(msgspec.Struct):
    custom_id: str | None
    response: _Response | None
    error: Any

    @property
    def succeeded(self) -> bool:
        return self.error is None and self.response is not None and self.response.status_code == 200


class ResultsFile:
    """Where results are appended: a file, a link to one, a pipe or a device."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._real = Path(os.path.realpath(path))

    def successes(self) -> set[str]:
        """The ids of the requests that succeeded. A file of anything but results is refused."""
        return {custom_id for custom_id, _ in self._successes()}

    def keep_successes(self) -> None:
        """Drop failures and an unfinished last line. An interruption leaves the file as it was."""
        if not self._is_occupied():
            return
        with writing(self._path), tempfile.TemporaryDirectory(dir=self._real.parent) as folder:
            kept = Path(folder, self._real.name)
            with kept.open("wb") as out:
                out.writelines(line.rstrip() + b"\n" for _, line in self._successes())
                out.flush()
                os.fsync(out.fileno())
            shutil.copymode(self._real, kept)
            kept.replace(self._real)

    def move_aside(self) -> Path | None:
        """Rename an earlier file to the first free one of NAME.1, NAME.2 and so on."""
        if not self._is_occupied():
            return None
        names = (Path(f"{self._real}.{number}") for number in count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        with writing(self._path):
            self._real.rename(aside)
            self._real.touch()
            shutil.copymode(aside, self._real)
        return aside

    def __enter__(self) -> "ResultsFile":
        with writing(self._path):
            self._file = self._path.open("ab")
        return self

    def __exit__(self, *exception: Any) -> None:
        with writing(self._path):
            self._file.close()

    def add(self, result: dict[str, Any]) -> None:
        with writing(self._path):
            self._file.write(msgspec.json.encode(result) + b"\n")
            self._file.flush()

    def _is_occupied(self) -> bool:
        """Whether the path is a file with content, and not one that a shell holds as stdout."""
        if not self._path.is_file():
            return False
        status = self._path.stat()
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(1)):
                return False
        return status.st_size > 0

    def _successes(self) -> Iterator[tuple[str, bytes]]:
        if not self._is_occupied():
            return
        with reading(self._path), self._path.open("rb") as file:
            for number, line in json_lines(file, self._path):
                try:
                    result = msgspec.json.decode(line, type=_Result)
                except (ValueError, RecursionError) as error:
                    if _is_unfinished(line):
                        return
                    raise FileError(
                        f"cannot resume: line {number} of {self._path} is not a result ({error}); "
                        f"name the output of the earlier run"
                    ) from None
                if result.succeeded and result.custom_id is not None:
                    yield result.custom_id, line


def _is_unfinished(line: bytes) -> bool:
    """Whether a run was interrupted as it wrote this line."""
    begins_one_result = _OPENING.startswith(line[: len(_OPENING)]) and _OPENING not in line[1:]
    return begins_one_result and not line.endswith(b"\n")
