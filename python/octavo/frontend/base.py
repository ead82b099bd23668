"""What `LLM` and `AsyncLLM` have in common."""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

from octavo.core.options import DEFAULT_MODEL, EngineOptions
from octavo.core.sampling_params import SamplingParams
from octavo.core.step import Limits
from octavo.core.validation import InvalidValue
from octavo.frontend.grammars.compiler import GrammarCompiler
from octavo.frontend.inputs.defaults import GenerationDefaults
from octavo.frontend.inputs.embedding_texts import EmbeddingTexts
from octavo.frontend.inputs.embeddings import Embedder
from octavo.frontend.inputs.lora import Adapters
from octavo.frontend.inputs.processors import create_processor
from octavo.frontend.inputs.requests import RequestFactory
from octavo.frontend.pinning import pinned
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.config.hf import read_config
from octavo.models.model import Model
from octavo.models.registry import build_model, is_registered
from octavo.weights.repository import LoadError, Repository

Self = TypeVar("Self", bound="Frontend")


class Frontend(ABC):
    """The keywords are the options of docs/reference/options.md."""

    def __init__(self, model: str = DEFAULT_MODEL, **options: Any) -> None:
        self._open(EngineOptions.from_keywords(model=model, **options))

    @classmethod
    def from_engine_args(cls: type[Self], engine_args: EngineOptions) -> Self:
        frontend = cls.__new__(cls)
        frontend._open(engine_args)
        return frontend

    def _open(self, options: EngineOptions) -> None:
        options = pinned(options)
        # Cheapest failure first: the config, then the other small files, and only then the weights.
        model = _checked_model(options)
        tokenizer = None
        if not options.frontend.skip_tokenizer_init:
            tokenizer = Tokenizer.load(options.model, options.frontend)
        processor = create_processor(model, options, tokenizer)
        generates = model.pooling is None
        defaults = GenerationDefaults(Repository(options.model), tokenizer, processor, generates)
        texts = None
        if model.pooling and tokenizer:
            texts = EmbeddingTexts(tokenizer, model.pooling, model.max_length)
        self.adapters = Adapters(model, options)
        self._grammars = GrammarCompiler(options, tokenizer)
        limits = self._start_engine(options)
        self.requests = RequestFactory(
            options, limits, tokenizer, processor, self._grammars, defaults
        )
        self._embedder = Embedder(self.requests, model.pooling, texts) if model.pooling else None

    @property
    def embedder(self) -> Embedder:
        if self._embedder is None:
            raise InvalidValue(
                'this model generates; to embed with it, pass runner="pooling"', "model"
            )
        return self._embedder

    @abstractmethod
    def _start_engine(self, options: EngineOptions) -> Limits: ...

    @abstractmethod
    def close(self) -> None:
        """Stop the engine and free its memory."""

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json asks for. It applies when you pass none."""
        return self.requests.default_params()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


def _checked_model(options: EngineOptions) -> Model:
    """Without its weights."""
    config = read_config(Repository(options.model))
    if is_registered(config) and not options.parallel.in_one_process:
        raise LoadError(
            "register_model does not reach other processes; give the family an entry point, as "
            "docs/guide/adding-a-model.md shows"
        )
    model = build_model(config, options.model)
    if model.pooling and options.drafting.speculation:
        raise LoadError("this model embeds, so there is nothing to draft; drop speculative_config")
    return model
