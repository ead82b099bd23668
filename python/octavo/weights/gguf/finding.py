"""Finding the GGUF files that a model's name and options stand for, and fetching only those."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.selection import choose_model, choose_projector, selectors, splits_of
from octavo.weights.location import Location, split_name

if TYPE_CHECKING:
    from octavo.weights.gguf.model import GgufModel

NO_PROJECTOR = "none"
_PREVIEW_BYTES = 4096


class Sizes(NamedTuple):
    """The bytes of GGUF models, each with all its splits and its projector."""

    chosen: int
    others: dict[str, int]
    """The other quantisations of the same model, each by the name that loads it."""


@dataclass(frozen=True)
class Choice:
    """One model among the GGUF files, `names`, of a location."""

    location: Location
    names: list[str]
    model: str
    """The name of its first file."""

    def open(self) -> "GgufModel":
        # Only a start from a GGUF file pays for these imports.
        from octavo.weights.gguf.architectures import check_architecture
        from octavo.weights.gguf.file import GgufFile
        from octavo.weights.gguf.model import GgufModel

        if opening := self.location.preview(self.model, _PREVIEW_BYTES):
            from octavo.weights.gguf.container import architecture_in

            if architecture := architecture_in(opening):
                check_architecture(architecture, f"{self.location}:{self.model}")
        model = GgufModel(GgufFile([*map(self.location.fetch, self._splits(self.model))]))
        is_asked = self.location.options.mmproj is not None
        if projector := self._projector(wanted=is_asked or model.may_take_images):
            path = projector if isinstance(projector, Path) else self.location.fetch(projector)
            model.add_projector(path, required=is_asked)
        return model

    def sizes(self) -> Sizes:
        sizes, projector = self.location.sizes(self.names), self._projector(wanted=True)
        tower = (
            projector.stat().st_size
            if isinstance(projector, Path)
            else sizes.get(projector or "", 0)
        )
        others = {
            f"{self.location}:{selector}": tower + sum(map(sizes.__getitem__, splits_of(name)))
            for selector, name in selectors(self.names, like=self.model).items()
            if name != self.model and all(map(sizes.get, splits_of(name)))
        }
        return Sizes(tower + sum(sizes[name] for name in self._splits(self.model)), others)

    def _splits(self, model: str) -> list[str]:
        for name in (splits := splits_of(model)):
            if name not in self.names:
                raise GgufError(
                    f"{self.location} lacks {name}, one of the model's {len(splits)} files; "
                    f"download it"
                )
        return splits

    def _projector(self, wanted: bool) -> Path | str | None:
        """A local path that the options give, or one of `names`."""
        asked = self.location.options.mmproj
        if asked == NO_PROJECTOR or not wanted:
            return None
        if asked is None:
            return choose_projector(self.names, self.model)
        if (path := Path(asked).expanduser()).is_file():
            return path
        if asked not in self.names:
            raise GgufError(f"mmproj={asked!r} is no file, here or in {self.location}; check it")
        return asked


def find_gguf(location: Location, sought: tuple[str, ...]) -> Choice | None:
    """The GGUF model that the options name, if any. Files that match `sought` come before one."""
    options, selector = location.options, split_name(location.options.model)[1]
    if selector and Path(options.model).expanduser().is_file():  # Its name may be anything.
        names = sorted({*location.matching("*.gguf"), selector})
        return _checked(Choice(location, names, splits_of(selector)[0]))
    is_asked = selector or options.load_format == "gguf"
    may_serve = is_asked or (options.load_format == "auto" and not location.matching(*sought))
    names = location.matching("*.gguf", "*/*.gguf") if may_serve else []
    if is_asked or names:
        return _checked(Choice(location, names, choose_model(names, selector, str(location))))
    if options.mmproj not in (None, NO_PROJECTOR):
        raise GgufError(f"mmproj is for a GGUF model, and {location} is none; leave it out")
    return None


def _checked(choice: Choice) -> Choice:
    options = choice.location.options
    if options.load_format not in ("auto", "gguf", "dummy"):
        raise GgufError(
            f"{options.model} is a GGUF model, not load_format={options.load_format!r}; leave the "
            f"option out"
        )
    return choice
