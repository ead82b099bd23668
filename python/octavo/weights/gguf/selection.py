"""Choosing among the GGUF files of a folder or a repository, by their names alone."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from octavo.weights.gguf.errors import GgufError

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![a-z0-9])(ud-)?([it]?q\d(_[a-z0-9]+)*|b?fp?(16|32)|(mx|nv)fp4(_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
# Projectors, importance matrices and the heads of drafts.
_COMPANION = re.compile(r"mmproj|(^|[-._])imatrix(_\w+)?\.gguf$|^(mtp|eagle3)-", re.IGNORECASE)
_USUAL_TAGS = "Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0"
_PROJECTOR_TAGS = "BF16", "F16", "F32", "Q8_0"


def splits_of(name: str) -> list[str]:
    """The names of all the files of the model that `name` is one of."""
    if not (match := _SPLIT.search(name)):
        return [name]
    numbers = range(1, max(int(match[2]), 1) + 1)
    return [_SPLIT.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers]


def tag_of(name: str) -> str | None:
    """The quantisation in a file's name, or else in its folder's, such as Q4_K_M."""
    tags = [match[0].upper() for match in _TAG.finditer(name)]
    return tags[-1] if tags else None


def models_in(names: Iterable[str]) -> list[str]:
    """The first file of each model."""
    own = (name for name in names if not _COMPANION.search(PurePosixPath(name).name))
    return sorted({splits_of(name)[0] for name in own})


def selectors(names: Iterable[str], like: str | None = None) -> dict[str, str]:
    """Each model's first file, by the shortest text that selects it: its tag, or its name.

    With `like`, only the quantisations of that file's model.
    """
    models = models_in(names)
    tags = [tag_of(name) for name in models]
    pairs = [(n, t) for n, t in zip(models, tags, strict=True) if _stem(n) == _stem(like or n)]
    return {tag if tag and tags.count(tag) == 1 else name: name for name, tag in pairs}


def choose_model(names: Sequence[str], selector: str | None, where: str) -> str:
    """The first file of the model that a tag or a file's name selects, or else of the usual one."""
    models = models_in(names)
    if selector is None:
        usual = (_tagged(models, tag) for tag in _USUAL_TAGS)
        found = next(filter(None, usual), models) if len(_stems(models)) == 1 else models
    elif selector.lower().endswith(".gguf"):
        files = [selector] if selector in names else []
        files = files or [n for n in names if f"/{n}".lower().endswith(f"/{selector}".lower())]
        found = sorted({splits_of(name)[0] for name in files})
    else:
        found = _tagged(models, selector.upper()) or _tagged(models, f"UD-{selector.upper()}")
    if len(found) == 1:
        return found[0]
    if not models:
        raise GgufError(f"{where} has no GGUF file of a model; check the name")
    problem = "several GGUF models" if found else f"no GGUF file for {selector}"
    choices = ", ".join(
        each for each, name in selectors(models).items() if name in (found or models)
    )
    raise GgufError(f"{where} has {problem}. Name one as {where}:CHOICE, from {choices}.")


def choose_projector(names: Sequence[str], model: str) -> str | None:
    """The projector that is certainly the model's: named for it, or with no other model around."""
    projectors = sorted(name for name in names if "mmproj" in PurePosixPath(name).name.lower())
    fitting = [name for name in projectors if _stem(name) == _stem(model)]
    if not fitting and len(_stems(models_in(names))) == 1 == len(_stems(projectors)):
        fitting = projectors
    best = (_tagged(fitting, tag) for tag in _PROJECTOR_TAGS)
    return next(iter(next(filter(None, best), fitting)), None)


def _tagged(names: Sequence[str], tag: str) -> list[str]:
    return [name for name in names if tag_of(name) == tag]


def _stems(names: Iterable[str]) -> set[str]:
    return set(map(_stem, names))


def _stem(name: str) -> str:
    """What a model's files have in common, whatever their quantisation."""
    bare = _TAG.sub("", _SPLIT.sub("", PurePosixPath(name).name)).lower()
    return re.sub(r"mmproj|\.gguf$|[^a-z0-9]", "", bare)
