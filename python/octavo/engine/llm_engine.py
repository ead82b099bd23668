"""vLLM's path to `LLMEngine`, for scripts. Nothing in Octavo imports this."""

from octavo import LLMEngine as LLMEngine
