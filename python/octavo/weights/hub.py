"""One commit of a repository on the Hugging Face Hub, and what the local cache knows of it.

A file is absent only if the commit's listing, or the Hub itself, has said so. That it cannot be
fetched is an error: a model without one of its settings would run, and answer otherwise.
"""

import errno
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import huggingface_hub as hub
import msgspec
from huggingface_hub import constants, errors

from octavo.core.system.disk_cache import keep
from octavo.core.system.imports import importing

_logger = logging.getLogger("octavo")

_STALE = "using the cached commit %.8s of %s: %s"
_COMMIT = re.compile(r"[0-9a-f]{40}")
# The second is the base of the HTTP client's errors, whichever client this version uses.
_FAILURES = OSError, errors.HTTPError  # type: ignore[attr-defined]


class HubError(Exception):
    """A failure to get something from the Hub. The message says what, and what to do."""


class _Listing(msgspec.Struct):
    """A commit's files, as they are kept in the cache. Another version is fetched anew."""

    format_version: Literal[1]
    files: list[str]


class _File(msgspec.Struct):
    rfilename: str


class _Info(msgspec.Struct):
    """What is needed of the Hub's description of a commit."""

    sha: str | None = None
    gated: bool | str | None = None
    siblings: list[_File] | None = None


@dataclass(frozen=True)
class Snapshot:
    """One commit of a Hub repository: its list of files, and their place in the local cache."""

    repository: str
    commit: str
    cache: Path
    listing: frozenset[str] | None
    """The names of the files. None if the Hub cannot be asked, and the cache has no list."""
    obstacle: str | None
    """The reason why nothing can be downloaded, if there is one."""

    @property
    def folder(self) -> Path:
        return _storage(self.repository, self.cache) / "snapshots" / self.commit

    def has(self, name: str) -> bool:
        if self.listing is not None:
            return name in self.listing
        cached = hub.try_to_load_from_cache(self.repository, name, self.cache, self.commit)
        if cached is None:
            raise HubError(
                f"cannot tell whether {self.repository} has {name}: it is not in the cache, and "
                f"{self.obstacle}. Load it once with access to the Hub; or if {self.folder} is "
                f"complete, name that folder."
            )
        return isinstance(cached, str)

    def fetch(self, name: str) -> Path:
        """The local path of one of the commit's files, downloaded if need be."""
        if (path := self.folder / name).is_file():
            return path
        if not (obstacle := self.obstacle):
            try:
                hub.hf_hub_download(
                    self.repository, name, revision=self.commit, cache_dir=self.cache
                )
                return path
            except (*_FAILURES, errors.XetDownloadError, RuntimeError) as error:
                obstacle = _explained(error, self.cache)
        raise HubError(f"{name} of {self.repository} is not in the cache, and {obstacle}")

    def preview(self, name: str, size: int) -> bytes:
        """The first bytes of a file that is not cached. `fetch` will explain any failure."""
        if self.obstacle or (self.folder / name).is_file():
            return b""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hub.hf_hub_url(self.repository, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        with (
            suppress(*_FAILURES),
            hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response,
        ):
            return next(response.iter_bytes(size), b"") if response.is_success else b""
        return b""

    def sizes(self, names: list[str]) -> dict[str, int]:
        """The bytes of some of the commit's files. Offline, one that is not cached counts as 0."""
        paths = {name: self.folder / name for name in names}
        sizes = {name: path.stat().st_size if path.is_file() else 0 for name, path in paths.items()}
        if self.obstacle or all(sizes.values()):
            return sizes
        try:
            tree = hub.list_repo_tree(self.repository, recursive=True, revision=self.commit)
            return sizes | {e.path: getattr(e, "size", 0) for e in tree if e.path in sizes}
        except _FAILURES as error:
            cause = _explained(error, self.cache)
            raise HubError(f"cannot list the files of {self.repository}: {cause}") from None


_resolved: dict[tuple[str, str | None, Path], Snapshot] = {}
"""Snapshots by commit, so that a process asks about each only once."""


def snapshot_of(
    repository: str, revision: str | None, download_dir: str | None, retry: bool = False
) -> Snapshot:
    """The commit that a revision stands for.

    A branch or tag is looked up anew at each call. With `retry`, so is a commit that failed.
    Without, a commit whose listing is cached is not looked up at all: it cannot have changed.
    """
    cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    snapshot = _resolved.get((repository, revision, cache))
    is_pinned = snapshot is None and not retry and _COMMIT.fullmatch(revision or "")
    if is_pinned and (listing := _own_listing(repository, str(revision), cache)):
        return Snapshot(repository, str(revision), cache, listing, None)
    if snapshot is None or (retry and snapshot.obstacle):
        snapshot = _resolve(repository, revision or constants.DEFAULT_REVISION, cache)
        _resolved[repository, snapshot.commit, cache] = snapshot
    return snapshot


def _resolve(repository: str, revision: str, cache: Path) -> Snapshot:
    with importing():
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repository)
    except errors.HFValidationError:
        raise HubError(f"{repository!r} is neither a folder nor a Hub id like org/name") from None
    try:
        info = _describe(repository, revision)
    except errors.RevisionNotFoundError:
        raise HubError(f"{repository} has no revision {revision!r}; check its spelling") from None
    # A captive portal answers, but not in JSON.
    except (*_FAILURES, ValueError, msgspec.DecodeError) as error:
        return _cached(repository, revision, cache, _explained(error, cache))
    if not (info.sha and _COMMIT.fullmatch(info.sha) and info.siblings is not None):
        return _cached(repository, revision, cache, "the Hub lists no files; check HF_ENDPOINT")

    files = sorted(each.rfilename for each in info.siblings)
    obstacle = _gate(repository, info.sha, files, cache) if info.gated else None
    # Anyone may list a gated repository. Without access, only the commit that is here can serve.
    if obstacle and (held := _cached_commit(repository, revision, cache)) not in (None, info.sha):
        _logger.warning(_STALE, held, repository, obstacle)
        return _resolve(repository, str(held), cache)
    if not obstacle and revision != info.sha:
        keep(_storage(repository, cache) / "refs" / revision, info.sha.encode())
    keep(_listing_path(repository, info.sha, cache), msgspec.json.encode(_Listing(1, files)))
    return Snapshot(repository, info.sha, cache, frozenset(files), obstacle)


def _describe(repository: str, revision: str) -> _Info:
    """What `model_info` gives. Importing that function would take longer than its request."""
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
    )

    url = f"{constants.ENDPOINT}/api/models/{repository}/revision/{quote(revision, safe='')}"
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    response = hub.get_session().get(url, headers=build_hf_headers(), timeout=timeout)
    hf_raise_for_status(response)
    return msgspec.json.decode(response.content, type=_Info)


def _gate(repository: str, commit: str, files: list[str], cache: Path) -> str | None:
    """Why a gated repository's files cannot be had, if so. Its README and licence always can."""
    for name in [name for name in files if name.endswith((".json", ".gguf"))][:1]:
        try:
            url = hub.hf_hub_url(repository, name, revision=commit)
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except _FAILURES as error:
            return _explained(error, cache)
    return None


def _cached(repository: str, revision: str, cache: Path, obstacle: str) -> Snapshot:
    if (commit := _cached_commit(repository, revision, cache)) is None:
        raise HubError(
            f"cannot get config.json or any other file of {repository}: it is no folder and is "
            f"not in the cache, and {obstacle}"
        )
    if commit != revision and not constants.is_offline_mode():
        _logger.warning(_STALE, commit, repository, obstacle)
    listing = _cached_listing(repository, commit, cache)
    return Snapshot(repository, commit, cache, listing, obstacle)


def _cached_commit(repository: str, revision: str, cache: Path) -> str | None:
    if _COMMIT.fullmatch(revision):
        return revision
    with suppress(OSError):
        held = _COMMIT.match((_storage(repository, cache) / "refs" / revision).read_text())
        return held[0] if held else None
    return None


def _own_listing(repository: str, commit: str, cache: Path) -> frozenset[str] | None:
    with suppress(OSError, msgspec.DecodeError):
        kept = _listing_path(repository, commit, cache).read_bytes()
        return frozenset(msgspec.json.decode(kept, type=_Listing).files)
    return None


def _cached_listing(repository: str, commit: str, cache: Path) -> frozenset[str] | None:
    """The cached list of a commit's files: Octavo's, or else the one that `hf download` leaves."""
    if (listing := _own_listing(repository, commit, cache)) is not None:
        return listing
    with suppress(errors.CachedRepoTreeNotFoundError):
        tree = hub.get_cached_repo_tree(repository, revision=commit, cache_dir=cache)
        return frozenset(each.path for each in tree)
    return None


def _storage(repository: str, cache: Path) -> Path:
    return cache / "--".join(["models", *repository.split("/")])


def _listing_path(repository: str, commit: str, cache: Path) -> Path:
    return _storage(repository, cache) / "octavo" / f"{commit}.json"


def _explained(error: BaseException, cache: Path) -> str:
    """The cause and the cure, in one line."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        if (status := error.response.status_code) in (401, 403, 404):
            return (
                f"the Hub answers {status}; check the name, and run `hf auth login` if it is "
                f"private or gated"
            )
        return f"the Hub answers {status}; try again later"
    cause = " ".join(str(error).split()) or type(error).__name__
    # Xet's client gives a full disk only in words.
    if getattr(error, "strerror", None) or os.strerror(errno.ENOSPC) in cause:
        cause = getattr(error, "strerror", None) or cause
        return f"{cache} cannot be written ({cause}); mend that, or set download_dir"
    return f"the Hub cannot be reached ({cause}); check the network"
