"""A model's files, in a folder or at one commit on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from octavo.core.options import ModelOptions
from octavo.weights.hub import HubError, Snapshot, snapshot_of


class LoadError(ValueError):
    """The model cannot be loaded. The message says why, and what to do."""


@dataclass(frozen=True)
class Repository:
    """The folder or Hub repository that `options.model` names.

    Two instances read the same commit only if their options name it: see `pinned`.
    """

    options: ModelOptions

    def __str__(self) -> str:
        return self.options.model

    @property
    def folder(self) -> Path:
        """The local folder of the files that `find` has returned."""
        return self._snapshot.folder if self._snapshot else Path(str(self)).expanduser()

    def pinned(self) -> ModelOptions:
        """The options, with their revision replaced by the commit that it stands for now."""
        snapshot = self._look_up(retry=True)
        return replace(self.options, revision=snapshot.commit) if snapshot else self.options

    def has(self, name: str) -> bool:
        with _as_load_error():
            return self._snapshot.has(name) if self._snapshot else (self.folder / name).is_file()

    def matching(self, *patterns: str) -> list[str]:
        """The names of the files that match. Offline they may be only those in the cache."""
        if self._snapshot is None or self._snapshot.listing is None:
            paths = (path for each in patterns for path in self.folder.glob(each) if path.is_file())
            return sorted({path.relative_to(self.folder).as_posix() for path in paths})
        paths_listed = (PurePosixPath("/", name) for name in self._snapshot.listing)
        found = (path for path in paths_listed if any(path.match(f"/{p}") for p in patterns))
        return sorted(str(path).removeprefix("/") for path in found)

    def find(self, name: str) -> Path | None:
        """The local path of a file, downloaded if need be. None if the model has no such file."""
        if not self.has(name):
            return None
        with _as_load_error():
            return self._snapshot.fetch(name) if self._snapshot else self.folder / name

    def read_json(self, name: str, kind: type = dict) -> Any:
        """An object, or an array if `kind` is `list`. None if the model has no such file."""
        if (path := self.find(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes(), object_hook=_special_float)
        except OSError as error:
            raise LoadError(
                f"cannot read {path} ({error.strerror}); check its permissions"
            ) from None
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{path} is not valid JSON ({error}); mend or replace it") from None
        if not isinstance(content, kind):
            wanted = "object" if kind is dict else "array"
            raise LoadError(f"{path} must hold a JSON {wanted}; mend or replace it")
        return content

    @cached_property
    def _snapshot(self) -> Snapshot | None:
        return self._look_up(retry=False)

    def _look_up(self, retry: bool) -> Snapshot | None:
        """The commit on the Hub, or None for a folder."""
        options = self.options
        if Path(options.model).expanduser().is_dir():
            return None
        with _as_load_error():
            return snapshot_of(options.model, options.revision, options.download_dir, retry)


def _special_float(values: dict[str, Any]) -> Any:
    """transformers writes a float that JSON lacks as an object: `{"__float__": "Infinity"}`."""
    return float(str(values["__float__"])) if values.keys() == {"__float__"} else values


@contextmanager
def _as_load_error() -> Iterator[None]:
    try:
        yield
    except HubError as error:
        raise LoadError(str(error)) from None
