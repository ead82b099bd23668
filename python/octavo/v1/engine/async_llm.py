"""vLLM's path to `AsyncLLM`."""

from octavo.frontend.async_llm import AsyncLLM as AsyncLLM
