"""vLLM's path to `AsyncLLMEngine`, for scripts. Nothing in Octavo imports this."""

from octavo import AsyncLLMEngine as AsyncLLMEngine
