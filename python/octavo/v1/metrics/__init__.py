"""vLLM's paths to its metrics."""
