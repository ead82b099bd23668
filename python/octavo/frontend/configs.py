"""The facts that scripts read from an engine's `model_config` and `vllm_config`."""

from dataclasses import dataclass
from typing import Any

import torch

from octavo.core.options import BatchOptions, EngineOptions, ParallelOptions
from octavo.core.step import Limits
from octavo.models.config.hf import read_config, resolve_dtype
from octavo.models.config.recorded import original
from octavo.weights.repository import Repository


@dataclass(frozen=True)
class ModelConfig:
    """The loaded model, with every default resolved."""

    model: str
    revision: str | None
    tokenizer: str
    dtype: torch.dtype
    max_model_len: int
    max_logprobs: int
    seed: int
    vocab_size: int
    hf_config: Any
    """transformers' config."""

    @property
    def hf_text_config(self) -> Any:
        return self.hf_config.get_text_config()

    def get_vocab_size(self) -> int:
        return self.vocab_size

    def get_hidden_size(self) -> int:
        return self.hf_text_config.hidden_size


@dataclass(frozen=True)
class CacheConfig:
    """The KV cache as it was allocated."""

    block_size: int
    num_gpu_blocks: int
    """The pages, on any device."""
    cache_dtype: str
    enable_prefix_caching: bool


@dataclass(frozen=True)
class EngineConfig:
    """The settings of a running engine. They cannot be changed."""

    model_config: ModelConfig
    cache_config: CacheConfig
    scheduler_config: BatchOptions
    parallel_config: ParallelOptions


def engine_config(options: EngineOptions, limits: Limits) -> EngineConfig:
    config, cache = read_config(Repository(options.model)), options.cache
    model = ModelConfig(
        model=options.model.model,
        revision=options.model.revision,
        tokenizer=options.frontend.tokenizer or options.model.model,
        dtype=resolve_dtype(config, options.model.dtype),
        max_model_len=limits.max_length,
        max_logprobs=options.frontend.max_logprobs,
        seed=options.frontend.seed,
        vocab_size=limits.vocab_size,
        hf_config=original(config),
    )
    return EngineConfig(
        model,
        CacheConfig(
            limits.page_size, limits.pages, cache.kv_cache_dtype, cache.enable_prefix_caching
        ),
        BatchOptions(limits.max_sequences, limits.max_step_tokens),
        options.parallel,
    )
