"""vLLM's paths to its current engine."""
