"""The files that users name. A failure is one line, which names the file and the cause."""

import codecs
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from octavo.core.validation import InvalidValue

_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


class FileError(InvalidValue):
    """An error in reading or writing a file that the user named."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror or error}") from None
    except UnicodeError:
        raise _not_utf8(name) from None


@contextmanager
def writing(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {name}: {error.strerror or error}") from None


def check_writable(path: str | Path) -> None:
    """Fail before a long run if its results could not be saved. Nothing is changed."""
    path = Path(path)
    with writing(path):
        if path.is_fifo():  # Its reader would take the closing for the end.
            return
        is_new = not path.exists()
        path.open("ab").close()
        if is_new:
            path.resolve().unlink()


def read_text(path: str | Path) -> str:
    with reading(path):
        return without_nul(Path(path).read_text("utf-8-sig"), path)


def without_nul(text: str, name: object) -> str:
    """Refuse UTF-16 with no byte order mark, which decodes as UTF-8 full of NULs."""
    if "\0" in text[:2]:
        raise _not_utf8(name)
    return text


def json_lines(lines: Iterable[bytes], name: object) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, numbered. Refuses UTF-16 and a JSON array."""
    begun = False
    with reading(name):
        for number, given in enumerate(lines, 1):
            if not (line := given.removeprefix(codecs.BOM_UTF8)).strip():
                continue
            if not begun and (line.startswith(_UTF16_MARKS) or b"\0" in line):
                raise _not_utf8(name)
            if not begun and line.lstrip().startswith(b"["):
                raise FileError(
                    f"{name} is a JSON array, not JSON lines; put each object on a line of its "
                    f"own, as `jq -c '.[]'` does"
                )
            begun = True
            yield number, line


def _not_utf8(name: object) -> FileError:
    return FileError(f"{name} is not UTF-8 (it may be UTF-16, or compressed); save it as UTF-8")
