"""The entry points through which other packages add families."""

import sys
from functools import lru_cache
from importlib import metadata
from pathlib import Path

GROUP = "octavo.models"


def entry_points() -> metadata.EntryPoints:
    """Those installed. The search reads a file of every package, so it waits for a change."""
    paths = filter(Path.exists, map(Path, sys.path))
    return _search(tuple((path, path.stat().st_mtime_ns) for path in paths))


@lru_cache(1)
def _search(_folders: object) -> metadata.EntryPoints:
    return metadata.entry_points(group=GROUP)
