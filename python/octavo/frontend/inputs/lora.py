"""From the LoRA adapter that a user names to the checked one that a request carries."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from octavo.core.lora_request import LoRARequest
from octavo.core.messages import Adapter
from octavo.core.options import ModelOptions
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.weights.repository import LoadError, Repository

_CACHED_ADAPTERS = 4096

AnyAdapter = LoRARequest | Adapter | None
"""An adapter as a user names it, one that is checked already, or none."""

Check = Callable[[str, str | None], Adapter]
"""Reads the adapter at a path and revision, and raises if it does not fit the model."""


class Adapters:
    """Finds LoRA adapters, and has each version checked once. `check` is None if LoRA is off."""

    def __init__(self, check: Check | None, download_dir: str | None) -> None:
        self._check = check
        self._download_dir = download_dir
        self._checked = lru_cache(_CACHED_ADAPTERS)(self._check_version)
        self._found_on_hub = lru_cache(_CACHED_ADAPTERS)(
            lambda named, reloads: self.find(named.lora_path)
        )
        self._reloads: Counter[str] = Counter()  # By place. A new count misses both caches.

    def reload(self, path: str) -> None:
        """Have the next use of this adapter read it anew."""
        self._reloads[_place(path)] += 1

    def reloaded_once(self, given: Iterable[Any]) -> list[Any]:
        """The adapters of one call's prompts, with `load_inplace` carried out once for them all."""
        listed, paths = [], set()
        for each in given:
            if isinstance(each, LoRARequest) and each.load_inplace:
                paths.add(each.lora_path)
                each = replace(each, load_inplace=False)
            listed.append(each)
        for path in paths:
            self.reload(path)
        return listed

    def attach(self, prepared: PreparedRequest, given: AnyAdapter) -> PreparedRequest:
        """The same request, to be run with an adapter."""
        if given is None:
            return prepared
        if not isinstance(given, LoRARequest | Adapter):
            raise InvalidValue(
                f"expected a LoRARequest, not {type(given).__name__}", "lora_request"
            )
        adapter = given if isinstance(given, Adapter) else self._requested(given)
        if adapter.tower_module and prepared.request.media:
            raise InvalidValue(
                f"the adapter {adapter.path} changes {adapter.tower_module}, and a vision tower "
                f"takes no adapter; merge it into its base model, or send only text",
                "lora_request",
            )
        return replace(
            prepared,
            request=msgspec.structs.replace(prepared.request, adapter=adapter),
            lora_request=given if isinstance(given, LoRARequest) else None,
        )

    def find(self, path: str) -> Adapter:
        """The adapter in a folder or on the Hub. A change of its files or commit is read anew."""
        try:
            if self._check is None:
                raise LoadError("adapters are off; start the engine with enable_lora")
            reloads = self._reloads[_place(path)]
            if not (folder := Path(path).expanduser()).is_dir():
                options = ModelOptions(path, download_dir=self._download_dir)
                return self._checked(path, Repository(options).pinned().revision, reloads)
            stats = [file.stat() for file in sorted(folder.glob("adapter_*"))]
            versions = tuple((stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats)
            return self._checked(str(folder.absolute()), None, (versions, reloads))
        except (ValueError, OSError, RuntimeError) as error:
            raise InvalidValue(str(error), "lora_request") from None

    def _requested(self, request: LoRARequest) -> Adapter:
        """Like `find`, but the Hub is asked once for each name and id, not for each prompt."""
        if request.load_inplace:
            self.reload(request.lora_path)
        with suppress(OSError, RuntimeError):  # `find` says what is wrong with the path.
            if not Path(request.lora_path).expanduser().is_dir():
                return self._found_on_hub(request, self._reloads[_place(request.lora_path)])
        return self.find(request.lora_path)

    def _check_version(self, path: str, revision: str | None, file_versions: object) -> Adapter:
        """Check an adapter. `file_versions` serves only as part of the cache's key."""
        assert self._check
        return self._check(path, revision)


def _place(path: str) -> str:
    """One spelling for each folder or Hub id. It touches no file, and so cannot fail."""
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
