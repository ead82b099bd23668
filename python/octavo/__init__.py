"""Octavo runs and serves large language models. Its public names are vLLM's."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from octavo.core.beam_search import BeamSearchOutput as BeamSearchOutput
    from octavo.core.beam_search import BeamSearchParams as BeamSearchParams
    from octavo.core.beam_search import BeamSearchSequence as BeamSearchSequence
    from octavo.core.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from octavo.core.engine_args import EngineArgs as EngineArgs
    from octavo.core.lora_request import LoRARequest as LoRARequest
    from octavo.core.outputs import ClassificationOutput as ClassificationOutput
    from octavo.core.outputs import ClassificationRequestOutput as ClassificationRequestOutput
    from octavo.core.outputs import CompletionOutput as CompletionOutput
    from octavo.core.outputs import EmbeddingOutput as EmbeddingOutput
    from octavo.core.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
    from octavo.core.outputs import Logprob as Logprob
    from octavo.core.outputs import PoolingOutput as PoolingOutput
    from octavo.core.outputs import PoolingRequestOutput as PoolingRequestOutput
    from octavo.core.outputs import RequestOutput as RequestOutput
    from octavo.core.outputs import ScoringOutput as ScoringOutput
    from octavo.core.outputs import ScoringRequestOutput as ScoringRequestOutput
    from octavo.core.pooling_params import PoolingParams as PoolingParams
    from octavo.core.prompts import ExplicitEncoderDecoderPrompt as ExplicitEncoderDecoderPrompt
    from octavo.core.prompts import PromptType as PromptType
    from octavo.core.prompts import TextPrompt as TextPrompt
    from octavo.core.prompts import TokensPrompt as TokensPrompt
    from octavo.core.sampling_params import RequestOutputKind as RequestOutputKind
    from octavo.core.sampling_params import SamplingParams as SamplingParams
    from octavo.core.structured_outputs import StructuredOutputsParams as StructuredOutputsParams
    from octavo.frontend.async_llm import AsyncLLM as AsyncLLM
    from octavo.frontend.async_llm import AsyncLLMEngine as AsyncLLMEngine
    from octavo.frontend.llm import LLM as LLM
    from octavo.frontend.llm_engine import LLMEngine as LLMEngine
    from octavo.frontend.transfer.client import TrainerClient as TrainerClient
    from octavo.models.registry import ModelRegistry as ModelRegistry

# Loaded on first use, so that `octavo --help` and `import octavo.ops` pay only for what they use.
_HOMES = {
    "AsyncEngineArgs": "core.engine_args",
    "AsyncLLM": "frontend.async_llm",
    "AsyncLLMEngine": "frontend.async_llm",
    "BeamSearchOutput": "core.beam_search",
    "BeamSearchParams": "core.beam_search",
    "BeamSearchSequence": "core.beam_search",
    "ClassificationOutput": "core.outputs",
    "ClassificationRequestOutput": "core.outputs",
    "CompletionOutput": "core.outputs",
    "EmbeddingOutput": "core.outputs",
    "EmbeddingRequestOutput": "core.outputs",
    "EngineArgs": "core.engine_args",
    "ExplicitEncoderDecoderPrompt": "core.prompts",
    "LLM": "frontend.llm",
    "LLMEngine": "frontend.llm_engine",
    "LoRARequest": "core.lora_request",
    "Logprob": "core.outputs",
    "ModelRegistry": "models.registry",
    "PoolingOutput": "core.outputs",
    "PoolingParams": "core.pooling_params",
    "PoolingRequestOutput": "core.outputs",
    "PromptType": "core.prompts",
    "RequestOutput": "core.outputs",
    "RequestOutputKind": "core.sampling_params",
    "SamplingParams": "core.sampling_params",
    "ScoringOutput": "core.outputs",
    "ScoringRequestOutput": "core.outputs",
    "StructuredOutputsParams": "core.structured_outputs",
    "TextPrompt": "core.prompts",
    "TokensPrompt": "core.prompts",
    "TrainerClient": "frontend.transfer.client",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in _HOMES:
        from octavo.core.system.imports import importing

        with importing():
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
