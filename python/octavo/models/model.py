"""What the runner needs from a model."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm.auto import tqdm

from octavo.layers.attention import CrossAttention, PagedAttention
from octavo.layers.base import Batch, Layer
from octavo.models.config.pooling import Pooling
from octavo.models.info import EncoderInfo
from octavo.models.pooler import Pooler
from octavo.ops.runtime.devices import activation_dtype
from octavo.ops.runtime.memory import trim_heap
from octavo.weights.checkpoint import Checkpoint, Read, open_checkpoint
from octavo.weights.formats import Quantization
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError, Repository
from octavo.weights.sharded import Saved
from octavo.weights.subfolders import WithSubfolders


class InputEncoder(Layer):
    """The part of a model that encodes an image or a source, outside the step's graph."""

    def describe(self) -> EncoderInfo:
        """What the frontend needs in order to make this encoder's `data`."""
        raise NotImplementedError

    @property
    def weight_count(self) -> int:
        return 0

    def load(self, loader: Loader) -> None:
        self.device = loader.device
        self.dtype = activation_dtype(loader.dtype, loader.device)

    def encode(self, data: bytes) -> Tensor:
        """Encode a `MultiModalItem` or `EncoderInput`'s `data` to `[positions, hidden_size]`."""
        raise NotImplementedError

    def largest_input(self) -> bytes:
        """The data that takes the most memory to encode."""
        raise NotImplementedError

    def as_activations(self, values: NDArray[Any]) -> Tensor:
        """A copy of `values` on the encoder's device, in the type of its activations."""
        return torch.from_numpy(values.copy()).to(self.device, self.dtype)


class Model(nn.Module):
    """A model as the runner sees it.

    A model is built from its config alone, so that it can be refused before any weight is
    downloaded. Call `load` with the result of `open_weights` before running it.
    """

    vocab_size: int
    max_length: int
    max_source_length = 0
    """The most states that the encoder of an encoder-decoder model makes."""
    longest_span = 0
    """The most tokens in a row, such as an image's, that see each other both ways."""
    quantization = Quantization()
    hidden_size: int
    pooling: Pooling | None = None
    """The settings of a model that embeds; None if the model generates."""
    pooler: Pooler
    """The module that makes embeddings, present only if the model embeds."""
    embedding_size = 0
    """The width of the pooler's output."""
    recordable = True
    """Whether `forward` uses only `octavo.ops`, views and `torch.empty`, as a graph needs."""
    base_prefix = ""
    """The prefix that a checkpoint saved without its head leaves off every name."""
    ignored_tensors = re.compile(r"\.inv_freq$")
    """Buffers and copies that checkpoints may hold, and that the model does not read."""
    respelled: Mapping[str, str] = {}
    """Patterns for other names that checkpoints use, each with its replacement."""
    tied: tuple[str, str] | None = None
    """The names of the embedding's and the head's weights, if the first serves as both."""
    stand_in: tuple[str, str] | None = None
    """The name of a weight that files may lack, and of the one to read in its place."""
    sources: dict[Layer, dict[str, Read]]
    """The stored tensors that each layer has been loaded from."""

    def forward(self, batch: Batch) -> Tensor:
        """The final hidden state of every token."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits for some rows of the final hidden states."""
        raise NotImplementedError

    def write_source(self, data: bytes, slots: Tensor) -> None:
        """Encode a source, and cache its keys and values. `slots` has a row per cache group."""
        raise NotImplementedError

    def drop_head(self) -> None:
        """Remove the language-model head, so that its weights are not loaded."""
        raise NotImplementedError

    def drop_tower(self) -> None:
        """Remove the vision tower, if there is one, so that its weights are not loaded."""

    def check_loaded(self, device: torch.device) -> None:
        """Raise if the weights show that the model cannot be run."""

    @property
    def causal(self) -> bool:
        """Whether no token attends to a later one."""
        layers = (each for each in self.modules() if isinstance(each, PagedAttention))
        return all(layer.causal or isinstance(layer, CrossAttention) for layer in layers)

    @property
    def no_chunking(self) -> bool:
        """Whether a prompt must go through in one step, with nothing taken from the cache."""
        reads_all = self.pooling is not None and self.pooling.modes != ("lasttoken",)
        return reads_all or not self.causal

    def use_pooling(self, pooling: Pooling) -> None:
        """Replace the language-model head with a pooler, so that the model embeds."""
        self.drop_tower()
        self.drop_head()
        self.pooling, self.pooler = pooling, Pooler(pooling, self.hidden_size)
        self.embedding_size = self.pooler.size

    def weight_bytes(self, dtype: torch.dtype, device: torch.device) -> int:
        return sum(layer.weight_bytes(dtype, device, self.quantization) for layer in self.layers())

    def open_weights(
        self, repository: Repository, dtype: torch.dtype, device: torch.device, rank: int = 0
    ) -> Loader:
        """Download and open the checkpoint. Only a sharded checkpoint differs by `rank`."""
        if repository.options.load_format == "sharded_state":
            return Saved.open(repository, rank, dtype, device)
        checkpoint = self.open_checkpoint(repository, dtype, device)
        if pair := self.tied or self.stand_in:
            checkpoint.tie(*pair)
        if self.tied and not self.pooling and checkpoint.differ(*self.tied):
            raise LoadError(
                f"config.json of {repository} ties {' and '.join(self.tied)}, but they differ. To "
                f"use both, pass hf_overrides={{'tie_word_embeddings': False}}."
            )
        head = self.pooling.head if self.pooling else ()
        if any("/" in layer.name for layer in head) and not checkpoint.is_dummy:
            checkpoint = WithSubfolders(checkpoint, repository)
        return Loader(checkpoint, dtype, device, self.quantization)

    def open_checkpoint(
        self, repository: Repository, dtype: torch.dtype, device: torch.device
    ) -> Checkpoint:
        """The stored tensors, under the names that the layers ask for."""
        return open_checkpoint(repository, dtype, self.base_prefix, self.respelled, device)

    def load(self, loader: Loader) -> None:
        layers = tqdm(self.layers(), "Loading weights", leave=False, disable=None)
        self.sources, reads = {}, loader.checkpoint.reads
        for count, layer in enumerate(layers, 1):
            reads.clear()
            layer.load(loader)
            self.sources[layer] = dict(reads)
            if count % 16 == 0:  # More often would cost page faults, for little more memory.
                trim_heap()
        loader.checkpoint.check_all_read(self.ignored_tensors)
        self.check_loaded(loader.device)

    def layers(self) -> list[Layer]:
        """The modules that load weights, in the order of loading."""
        return [module for module in self.modules() if isinstance(module, Layer)]
