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
        from octavo.weights.gguf.file import GgufFile
        from octavo.weights.gguf.model import GgufModel

        model = GgufModel(GgufFile([*map(self.location.fetch, self._splits(self.model))]))
        is_asked = self.location.options.mmproj is not None
        if projector := self._projector(wanted=is_asked or model.may_take_images):
            path = projector if isinstance(projector, Path) else self.location.fetch(projector)
            model.add_projector(path, required=is_asked)
            model.paths.append(path)
        return model

    def sizes(self) -> Sizes:
        found = selectors(self.names, like=self.model)
        whole = (name for name in found.values() if set(splits_of(name)) <= set(self.names))
        files = {name: self._splits(name) for name in (self.model, *whole)}
        projector = self._projector(wanted=True)
        beside = [projector] if isinstance(projector, str) else []
        sizes = self.location.sizes([name for each in files.values() for name in each] + beside)
        extra = projector.stat().st_size if isinstance(projector, Path) else 0
        totals = {
            name: extra + sum(sizes[n] for n in each + beside) for name, each in files.items()
        }
        chosen = totals.pop(self.model)
        return Sizes(
            chosen, {f"{self.location}:{s}": totals[n] for s, n in found.items() if n in totals}
        )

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
    names = location.matching("*.gguf", "*/*.gguf")
    is_implied = options.load_format == "auto" and names and not location.matching(*sought)
    if selector or is_implied or options.load_format == "gguf":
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
