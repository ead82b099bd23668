"""From the adapter that a user names to the one that a request carries, checked in full."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import msgspec
import torch

from octavo.core.lora_request import LoRARequest
from octavo.core.messages import Adapter
from octavo.core.options import EngineOptions, ModelOptions
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.requests import Prepared
from octavo.models.model import Model
from octavo.models.transforms.lora import AdapterReader
from octavo.weights.peft import LoraWeights
from octavo.weights.repository import LoadError, Repository

_REMEMBERED = 4096

Named = LoRARequest | Adapter | None


class Adapters:
    def __init__(self, model: Model, options: EngineOptions) -> None:
        self._model = model
        self._repository = Repository(options.model)
        self._reader = AdapterReader(model, options) if options.lora.enable_lora else None
        self._checked = lru_cache(_REMEMBERED)(self._check)
        self._found_on_hub = lru_cache(_REMEMBERED)(lambda request: self.find(request.lora_path))

    def attach(self, prepared: Prepared, given: Named) -> Prepared:
        if given is None:
            return prepared
        if not isinstance(given, LoRARequest | Adapter):
            raise InvalidValue(
                f"expected a LoRARequest, not {type(given).__name__}", "lora_request"
            )
        adapter = given if isinstance(given, Adapter) else self._requested(given)
        return replace(prepared, request=msgspec.structs.replace(prepared.request, adapter=adapter))

    def find(self, path: str) -> Adapter:
        """Reads it the first time, and again when its files or its commit have changed."""
        try:
            if self._reader is None:
                raise LoadError("adapters are off; start the engine with enable_lora")
            if not (folder := Path(path).expanduser()).is_dir():
                options = ModelOptions(path, download_dir=self._repository.options.download_dir)
                return self._checked(path, Repository(options).pinned().revision, ())
            stats = [file.stat() for file in sorted(folder.glob("adapter_*"))]
            versions = tuple((stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats)
            return self._checked(str(folder.absolute()), None, versions)
        except (ValueError, OSError, RuntimeError) as error:
            raise InvalidValue(str(error), "lora_request") from None

    def _requested(self, request: LoRARequest) -> Adapter:
        """The Hub is asked once for each name and id, not for each prompt."""
        with suppress(OSError, RuntimeError):  # `find` says what is wrong with the path.
            if not Path(request.lora_path).expanduser().is_dir():
                return self._found_on_hub(request)
        return self.find(request.lora_path)

    def _check(self, path: str, revision: str | None, versions: object) -> Adapter:
        assert self._reader
        weights = self._reader.read(path, revision)
        if weights.base_copies and self._repository.options.load_format != "dummy":
            self._check_copies(path, weights, self._reader)
        return Adapter(weights.digest, path, revision)

    def _check_copies(self, path: str, weights: LoraWeights, reader: AdapterReader) -> None:
        """PEFT would use them in place of the model's, so they must be the same."""
        if self._repository.options.load_format == "sharded_state":
            raise LoadError(
                f"the adapter {path} has its own {min(weights.base_copies)}, which cannot be "
                f"compared with a sharded checkpoint's. Load the original model; or if that tensor "
                f"was not trained or resized, save the adapter with save_embedding_layers=False."
            )
        model, cpu = self._model, torch.device("cpu")
        checkpoint = model.open_weights(self._repository, torch.float32, cpu).checkpoint
        for stored, copy in weights.base_copies.items():
            name = reader.respell(stored)
            own = checkpoint.peek(model.tied[0] if model.tied and name == model.tied[1] else name)
            # Either may have been rounded to 16 bits.
            if own is None or own.shape != copy.shape or not _close(own, copy):
                raise LoadError(
                    f"the adapter {path} has its own {stored}, which differs from the model's. "
                    f"Merge it into its base model; or if that tensor was not trained or resized, "
                    f"save the adapter with save_embedding_layers=False."
                )


def _close(first: torch.Tensor, second: torch.Tensor) -> bool:
    pieces = zip(first.split(4096), second.split(4096), strict=True)
    return all(torch.allclose(a.float(), b.float(), rtol=2**-7, atol=1e-7) for a, b in pieces)
