"""A model's files as transformers names them, whether they exist or a GGUF file stands for them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from octavo.core.options import ModelOptions
from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.finding import Choice, Sizes, find_gguf
from octavo.weights.hub import HubError
from octavo.weights.location import Location

if TYPE_CHECKING:
    from octavo.weights.gguf.model import GgufModel


class LoadError(ValueError):
    """The model cannot be loaded. The message says why, and what to do."""


@dataclass(frozen=True)
class Repository:
    """The folder, Hub repository or GGUF file that `options.model` names.

    Two instances read the same commit only if their options name it: see `pinned`.
    """

    options: ModelOptions
    sought: tuple[str, ...] = ("*.safetensors", "*.bin")
    """Patterns for the files that are wanted of it. If it has none, a GGUF file in it serves."""

    def __str__(self) -> str:
        return self.options.model

    @property
    def folder(self) -> Path:
        """The local folder of the files that `find` has returned."""
        with as_load_error():
            return self._location.folder

    @cached_property
    def gguf(self) -> "GgufModel | None":
        """The GGUF model, downloaded if need be. It hides all other files."""
        with as_load_error():
            return self._choice.open() if self._choice else None

    def gguf_sizes(self) -> Sizes | None:
        """The bytes of the GGUF model and of its other quantisations. Nothing is downloaded."""
        with as_load_error():
            return self._choice.sizes() if self._choice else None

    def pinned(self) -> ModelOptions:
        """The options, with their revision replaced by the commit that it stands for now."""
        with as_load_error():
            snapshot = self._location.look_up(retry=True)
        return replace(self.options, revision=snapshot.commit) if snapshot else self.options

    def has(self, name: str) -> bool:
        with as_load_error():
            return name in self.gguf.settings if self.gguf else self._location.has(name)

    def matching(self, *patterns: str) -> list[str]:
        """The names of the files that match. Offline they may be only those in the cache."""
        with as_load_error():
            if not self.gguf:
                return self._location.matching(*patterns)
            paths = {name: PurePosixPath("/", name) for name in sorted(self.gguf.settings)}
        return [name for name, path in paths.items() if any(path.match(f"/{p}") for p in patterns)]

    def find(self, name: str) -> Path | None:
        """The local path of a file, downloaded if need be. None if it has none on disk."""
        if self.gguf or not self.has(name):
            return None
        with as_load_error():
            return self._location.fetch(name)

    def read(self, name: str) -> bytes | None:
        """A small file's contents. None if the model has no such file."""
        if self.gguf and self.has(name):
            return json.dumps(self.gguf.settings[name], indent=2).encode()
        if (path := self.find(name)) is None:
            return None
        try:
            return path.read_bytes()
        except OSError as error:
            raise LoadError(
                f"cannot read {path} ({error.strerror}); check its permissions"
            ) from None

    def read_json(self, name: str, kind: type = dict) -> Any:
        """An object, or an array if `kind` is `list`. None if the model has no such file."""
        if (data := self.read(name)) is None:
            return None
        path = self.folder / name
        try:
            content = json.loads(data, object_hook=_special_float)
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{path} is not valid JSON ({error}); mend or replace it") from None
        if not isinstance(content, kind):
            wanted = "object" if kind is dict else "array"
            raise LoadError(f"{path} must hold a JSON {wanted}; mend or replace it")
        return content

    @cached_property
    def _location(self) -> Location:
        return Location(self.options)

    @cached_property
    def _choice(self) -> Choice | None:
        return find_gguf(self._location, self.sought)


def _special_float(values: dict[str, Any]) -> Any:
    """transformers writes a float that JSON lacks as an object: `{"__float__": "Infinity"}`."""
    return float(str(values["__float__"])) if values.keys() == {"__float__"} else values


@contextmanager
def as_load_error() -> Iterator[None]:
    """Turn the errors of the Hub and of GGUF files into `LoadError`."""
    try:
        yield
    except (HubError, GgufError) as error:
        raise LoadError(str(error)) from None
