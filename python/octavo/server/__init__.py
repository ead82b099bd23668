"""OpenAI's API over HTTP: routes, request bodies, limits, the key and metrics."""
