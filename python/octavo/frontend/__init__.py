"""`LLM` and `AsyncLLM`: prompts to requests, and tokens to text."""
