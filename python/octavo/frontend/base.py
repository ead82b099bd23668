"""What `LLM` and `AsyncLLM` have in common."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, TypeVar

from octavo.core.engine_args import EngineArgs
from octavo.core.options import DEFAULT_MODEL, EngineOptions
from octavo.core.pooling_params import PoolingParams
from octavo.core.sampling_params import SamplingParams
from octavo.core.step import Limits
from octavo.core.validation import InvalidValue
from octavo.frontend.configs import EngineConfig, ModelConfig, engine_config
from octavo.frontend.grammars.compiler import GrammarCompiler
from octavo.frontend.inputs.classification import Classifier
from octavo.frontend.inputs.defaults import GenerationDefaults
from octavo.frontend.inputs.embedding_texts import EmbeddingTexts
from octavo.frontend.inputs.embeddings import Embedder
from octavo.frontend.inputs.lora import Adapters
from octavo.frontend.inputs.pairs import PairOptions, PairTexts
from octavo.frontend.inputs.processors import create_processor
from octavo.frontend.inputs.requests import RequestFactory
from octavo.frontend.inputs.scoring import Scoring
from octavo.frontend.pinning import pinned
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.inspection import inspect_model
from octavo.models.transforms.lora_check import AdapterChecker
from octavo.runner.memory.fit import check_gguf_fits
from octavo.weights.repository import Repository

Self = TypeVar("Self", bound="Frontend")


class Frontend(ABC):
    """The base of `LLM` and `AsyncLLM`: it checks a model, and makes requests for its engine.

    The keywords are the options of docs/reference/options.md.
    """

    def __init__(self, model: str = DEFAULT_MODEL, **options: Any) -> None:
        self._open(EngineOptions.from_keywords(model=model, **options))

    @classmethod
    def from_engine_args(cls: type[Self], engine_args: EngineArgs | EngineOptions) -> Self:
        """The same as the constructor, with the options in one object."""
        if isinstance(engine_args, EngineArgs):
            engine_args = engine_args.create_engine_config()
        frontend = cls.__new__(cls)
        frontend._open(engine_args)
        return frontend

    def _open(self, options: EngineOptions, engine_is_started: bool = False) -> None:
        options = self._options = pinned(options)
        if not engine_is_started:  # Or its weights may be in memory already.
            check_gguf_fits(options)
        # Cheapest failure first: the config, then the other small files, and only then the weights.
        model = inspect_model(options)
        tokenizer = None
        if not options.frontend.skip_tokenizer_init:
            tokenizer = Tokenizer.load(options.model, options.frontend)
        processor = create_processor(model, options, tokenizer)
        defaults = GenerationDefaults(model, Repository(options.model), tokenizer, processor)
        texts = None
        if model.pooling and tokenizer:
            texts = EmbeddingTexts(tokenizer, model.pooling, model.max_length)
        check_adapter = AdapterChecker(options).check if options.lora.enable_lora else None
        self.adapters = Adapters(check_adapter, options.model.download_dir)
        self._grammars = GrammarCompiler(options, tokenizer)
        limits = self._start_engine(options)
        self.requests = RequestFactory(
            options, limits, tokenizer, processor, self._grammars, defaults
        )
        self._model_info = model
        task = model.pooling and (Classifier if model.pooling.classes else Embedder)
        self._task = task(self.requests, model, texts) if task else None

    @property
    def options(self) -> EngineOptions:
        """The options that it started with, with each revision as a commit."""
        return self._options

    @property
    def pooling_task(self) -> Classifier | Embedder:
        """The maker of a pooling model's requests. Raises `InvalidValue` if the model generates."""
        if self._task is None:
            raise InvalidValue(
                'this model generates; to embed with it, pass runner="pooling"', "model"
            )
        return self._task

    @property
    def embedder(self) -> Embedder:
        if not isinstance(task := self.pooling_task, Embedder):
            raise InvalidValue("this model does not embed; use classify or score", "model")
        return task

    @property
    def classifier(self) -> Classifier:
        if not isinstance(self._task, Classifier):
            raise InvalidValue(
                "this model has no labels; load one for sequence classification", "model"
            )
        return self._task

    def scoring(
        self, queries: Any, documents: Any, params: PoolingParams, options: PairOptions
    ) -> Scoring:
        """The work of scoring documents against queries."""
        return Scoring(self.pooling_task, self._pair_texts, queries, documents, params, options)

    @cached_property
    def _pair_texts(self) -> PairTexts:
        return PairTexts(self.requests, self._model_info)

    @cached_property
    def vllm_config(self) -> EngineConfig:
        """The settings of the running engine, under vLLM's names."""
        return engine_config(self._options, self.requests.limits)

    @property
    def model_config(self) -> ModelConfig:
        return self.vllm_config.model_config

    @abstractmethod
    def _start_engine(self, options: EngineOptions) -> Limits:
        """Start the engine, and wait until it has loaded the model."""

    @abstractmethod
    def close(self) -> None:
        """Stop the engine and free its memory."""

    def get_default_sampling_params(self) -> SamplingParams:
        """The parameters in the model's generation_config.json, which apply if you pass none."""
        return self.requests.default_params()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()
