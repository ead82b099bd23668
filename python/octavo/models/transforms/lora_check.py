"""Checking that a LoRA adapter fits a model, before any request that names it is accepted."""

import torch

from octavo.core.messages import Adapter
from octavo.core.options import EngineOptions
from octavo.models.build import build_model
from octavo.models.config.hf import read_config
from octavo.models.transforms.lora import AdapterReader
from octavo.weights.peft import LoraWeights
from octavo.weights.repository import LoadError, Repository


class AdapterChecker:
    """Checks adapters against a model without weights. Making one refuses a model without LoRA."""

    def __init__(self, options: EngineOptions) -> None:
        self._repository = Repository(options.model)
        self._model = build_model(read_config(self._repository), options.model)
        self._reader = AdapterReader(self._model, options)

    def check(self, path: str, revision: str | None) -> Adapter:
        """Read a whole adapter. Raises `LoadError` if the model cannot run it."""
        weights = self._reader.read(path, revision)
        if weights.base_copies and self._repository.options.load_format != "dummy":
            self._check_copies(path, weights)
        in_tower = next(filter(self._reader.in_tower, weights.skipped), None)
        return Adapter(weights.digest, path, revision, in_tower)

    def _check_copies(self, path: str, weights: LoraWeights) -> None:
        """An adapter's copies of base tensors must equal the model's, as PEFT would use them."""
        if self._repository.options.load_format == "sharded_state":
            raise LoadError(
                f"the adapter {path} has its own {min(weights.base_copies)}, which cannot be "
                f"compared with a sharded checkpoint's. Load the original model; or if that tensor "
                f"was not trained or resized, save the adapter with save_embedding_layers=False."
            )
        model, cpu = self._model, torch.device("cpu")
        checkpoint = model.open_weights(self._repository, torch.float32, cpu).checkpoint
        for stored, copy in weights.base_copies.items():
            name = self._reader.respell(stored)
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
