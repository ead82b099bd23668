"""LoRA, applied to a model from outside: which of its modules take adapters, and how."""

import re

from octavo.core.options import EngineOptions, LoraOptions, ModelOptions
from octavo.layers.embedding import Embedding
from octavo.layers.linear import Linear
from octavo.layers.lora import LoraEmbedding, LoraLayer, LoraLinear
from octavo.models.decoder import Decoder, native_decoder
from octavo.models.model import Model
from octavo.weights.peft import LoraWeights, Target, read_adapter
from octavo.weights.repository import LoadError, Repository
from octavo.weights.shard_spec import WHOLE


class AdapterReader:
    """Reads LoRA adapters, and checks them against the modules of a model.

    Make the reader before the model is split, so that every rank accepts the same adapters.
    """

    def __init__(self, model: Model, options: EngineOptions) -> None:
        decoder = native_decoder(model, "enable_lora")
        self._max_rank = options.lora.max_lora_rank
        self._download_dir = options.model.download_dir
        self._respelled, self._prefix = decoder.respelled, decoder.base_prefix
        self._ignored = re.compile(decoder.names.ignored)
        self._tower = (
            re.compile(tower.tensors) if (tower := getattr(decoder, "tower", None)) else None
        )
        self._run = {name for layer in decoder.layers() for name in layer.names}
        self._targets = {
            name: Target(size, layer.in_features)
            for _, layer in _linear_layers(decoder)
            if not isinstance(layer, Embedding)
            for name, size in layer.parts.items()
        }
        self._targets[_embedding_name(decoder)] = Target(decoder.hidden_size, decoder.vocab_size)
        if decoder.pooling is None:
            self._targets[decoder.names.head] = Target(decoder.vocab_size, decoder.hidden_size)

    def read(self, path: str, revision: str | None = None) -> LoraWeights:
        repository = Repository(ModelOptions(path, revision, download_dir=self._download_dir))
        try:
            return read_adapter(repository, self._find, self._max_rank, self._is_skipped)
        except OSError as error:
            raise LoadError(f"cannot read the adapter {path} ({error}); check its files") from None

    def respell(self, tensor: str) -> str:
        """The model's name for a tensor that a checkpoint may name otherwise."""
        for pattern, spelling in self._respelled.items():
            tensor = re.sub(pattern, spelling, tensor)
        return tensor

    def in_tower(self, module: str) -> bool:
        """Whether a module is the vision tower's, so that changing it does nothing to text."""
        return bool(self._tower and self._tower.search(f"{module}.weight"))

    def _find(self, module: str) -> tuple[str, Target] | None:
        names = (name for name in self._names(module) if name in self._targets)
        return next(((name, self._targets[name]) for name in names), None)

    def _is_skipped(self, module: str) -> bool:
        """A family's `ignored` only lets tensors go unread, so it may also match some that run."""
        is_ignored = self._ignored.search(f"{module}.weight") is not None
        return self.in_tower(module) or (is_ignored and self._run.isdisjoint(self._names(module)))

    def _names(self, module: str) -> tuple[str, str]:
        """What the model may call an adapter's module."""
        name = self.respell(f"{module}.weight").removesuffix(".weight")
        return name, self._prefix + name


def apply_lora(model: Model, options: LoraOptions) -> list[LoraLayer]:
    """Wrap every linear layer, the embedding and the head, as far as this rank has them."""
    decoder = native_decoder(model, "enable_lora")
    vocabulary, width = decoder.vocab_size, decoder.hidden_size
    for path, layer in _linear_layers(decoder):
        if not isinstance(layer, Embedding) and path.partition(".")[0] != "head":
            decoder.set_submodule(path, LoraLinear(layer, options))
    # The embedding and the head may be tied or sharded, but their adapters are separate and whole.
    if hasattr(decoder, "embedding"):
        parts = {_embedding_name(decoder): width}
        table = LoraEmbedding(decoder.embedding, vocabulary, parts, WHOLE, options)
        decoder.set_submodule("embedding", table)
    if hasattr(decoder, "head"):
        parts = {decoder.names.head: vocabulary}
        decoder.set_submodule("head", LoraLayer(decoder.head, width, parts, WHOLE, options))
    return [layer for layer in decoder.modules() if isinstance(layer, LoraLayer)]


def _linear_layers(decoder: Decoder) -> list[tuple[str, Linear]]:
    """The layers that take adapters.

    A vision tower's do not, as all requests share an image's embeddings; nor do a pooler's, which
    runs outside the step.
    """
    return [
        (path, layer)
        for path, layer in decoder.named_modules()
        if isinstance(layer, Linear) and not path.startswith(("tower.", "pooler."))
    ]


def _embedding_name(decoder: Decoder) -> str:
    return decoder.names.base + decoder.names.embedding
