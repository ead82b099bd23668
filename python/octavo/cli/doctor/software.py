"""The installed packages. This must work when torch or the native module does not."""

import platform
import sys
from collections.abc import Iterator
from importlib import import_module, metadata

from packaging.requirements import Requirement

from octavo.cli.doctor.findings import Fact, Finding, Problem


def versions() -> Iterator[Finding]:
    yield Fact("octavo", _version("octavo") or "not installed")
    yield Fact("python", f"{platform.python_version()} at {sys.executable}")
    yield Fact("system", platform.platform())
    for name in "torch", "transformers":
        yield Fact(name, _version(name) or "not installed")
    for needed in map(Requirement, (_version("octavo") and metadata.requires("octavo")) or []):
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        found = _version(needed.name)
        if found is None or not needed.specifier.contains(found, prereleases=True):
            has = f"{found} is installed" if found else "it is not installed"
            yield Problem(f"Octavo needs {needed}, but {has}.", f"Run: pip install '{needed}'")


def load_failure() -> Problem | None:
    try:
        import_module("torch")
    except (ImportError, OSError) as error:
        return Problem(f"torch does not load: {error}", "Run: pip install --force-reinstall torch")
    try:
        import_module("octavo.ops")
    except ValueError as error:
        return Problem(f"A setting is wrong: {error}", "Correct it, or unset it.")
    except (ImportError, AttributeError) as error:
        return Problem(
            f"Octavo's native module does not load: {error}",
            "If that names no cure, reinstall Octavo for this Python: from a wheel, or in its "
            "source folder with `pip install --force-reinstall --no-deps --no-cache-dir .`",
        )
    return None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
