"""vLLM's path to adapters."""
