"""Where a model's files are: in a folder, or at one commit on the Hugging Face Hub."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from octavo.core.options import ModelOptions
from octavo.weights.hub import HubError, Snapshot, snapshot_of


def split_name(model: str) -> tuple[str, str | None]:
    """The folder or Hub id in a model's name, and what selects a GGUF file there, if anything."""
    path = Path(model).expanduser()
    if path.is_file():
        return str(path.parent), path.name
    place, _, selector = model.rpartition(":")
    return (place, selector) if place and selector and not path.is_dir() else (model, None)


def absolute_name(model: str) -> str:
    """The name by which a process in another working folder finds the same files."""
    is_local = Path(split_name(model)[0]).expanduser().is_dir()
    return str(Path(model).expanduser().absolute()) if is_local else model


@dataclass(frozen=True)
class Location:
    """The files of the folder or Hub repository in `options.model`. Failures are `HubError`s."""

    options: ModelOptions

    def __str__(self) -> str:
        return split_name(self.options.model)[0]

    @property
    def folder(self) -> Path:
        """The local folder of the files that `fetch` has returned."""
        return self._snapshot.folder if self._snapshot else Path(str(self)).expanduser()

    def has(self, name: str) -> bool:
        return self._snapshot.has(name) if self._snapshot else (self.folder / name).is_file()

    def matching(self, *patterns: str) -> list[str]:
        """The names of the files that match. Offline they may be only those in the cache."""
        if self._snapshot is None or self._snapshot.listing is None:
            paths = (path for each in patterns for path in self.folder.glob(each) if path.is_file())
            return sorted({path.relative_to(self.folder).as_posix() for path in paths})
        paths_listed = (PurePosixPath("/", name) for name in self._snapshot.listing)
        found = (path for path in paths_listed if any(path.match(f"/{p}") for p in patterns))
        return sorted(str(path).removeprefix("/") for path in found)

    def fetch(self, name: str) -> Path:
        """The local path of one of the files, downloaded if need be."""
        return self._snapshot.fetch(name) if self._snapshot else self.folder / name

    def preview(self, name: str, size: int) -> bytes:
        """The first bytes of a file that has yet to be downloaded. Else none."""
        return self._snapshot.preview(name, size) if self._snapshot else b""

    def sizes(self, names: list[str]) -> dict[str, int]:
        """The bytes of some of the files. None is downloaded."""
        if self._snapshot:
            return self._snapshot.sizes(names)
        return {name: (self.folder / name).stat().st_size for name in names}

    def look_up(self, retry: bool) -> Snapshot | None:
        """The commit on the Hub, or None for a folder."""
        options, name = self.options, str(self)
        if Path(name).expanduser().is_dir():
            return None
        if options.model.lower().endswith(".gguf") and name == options.model:
            raise HubError(
                f"there is no file {name}; check the path, or name one on the Hub as "
                f"org/name:file.gguf"
            )
        return snapshot_of(name, options.revision, options.download_dir, retry)

    @cached_property
    def _snapshot(self) -> Snapshot | None:
        return self.look_up(retry=False)
