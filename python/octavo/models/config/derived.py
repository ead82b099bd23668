"""The cache of what transformers derives from a model's files.

Importing transformers takes longer than all the rest of a start. So a process that has had to keeps
the results, and the next one need not. An entry is named for the contents of its inputs and for all
the code that had a part in it, so it cannot be stale.
"""

import hashlib
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from octavo.core.system.disk_cache import CacheEntry
from octavo.models.config.plugins import entry_points

T = TypeVar("T")

_VERSION = 1
_LIBRARIES = "transformers", "tokenizers", "torch"
# transformers chooses a tokenizer by which of these are installed.
_OPTIONAL_LIBRARIES = "sentencepiece", "tiktoken", "mistral_common"


def code_digest(module: str) -> str:
    """The digest of the modules in this file's package. Take it on import, before any upgrade."""
    paths = sorted(Path(module).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


_CODE = code_digest(__file__)


def derived_entry(topic: str, inputs: object, kind: type[T], limit: int) -> CacheEntry[T] | None:
    """The entry for what is derived from `inputs`, which must name any code outside this folder.

    None if one of the libraries runs from a checkout, where it may change at any time.
    """
    libraries = [*map(_release, _LIBRARIES)]
    if None in libraries:
        return None
    libraries += map(_release, _OPTIONAL_LIBRARIES)
    plugins = sorted((point.name, point.value) for point in entry_points())
    return CacheEntry(topic, _VERSION, (libraries, plugins, _CODE, inputs), kind, limit)


def may_be_customised() -> bool:
    """Whether this process may have registered classes of its own with transformers."""
    return "transformers.models.auto.configuration_auto" in sys.modules


def is_stock(instance: object) -> bool:
    """Whether an object's class is one of transformers' own."""
    return type(instance).__module__.startswith("transformers.")


@cache
def _release(package: str) -> tuple[str, int] | None:
    """A package's version and when it was installed, unless it is absent or is a checkout."""
    try:
        installed, spec = distribution(package), find_spec(package)
    except PackageNotFoundError:
        return None
    main = Path(str(installed.locate_file(f"{package}/__init__.py")))
    if not (spec and spec.origin and Path(spec.origin) == main):
        return None
    # A notebook may upgrade a package that it has imported, and go on running the old one.
    version = getattr(sys.modules.get(package), "__version__", None) or installed.version
    return str(version), main.stat().st_mtime_ns
