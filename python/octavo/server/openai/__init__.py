"""OpenAI's API, with the fields and routes that vLLM adds to it."""
