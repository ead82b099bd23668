"""One module for each family of routes."""

from typing import Any

from octavo.server.openai.routes import chat, completions, embeddings, tokens
from octavo.server.service import Endpoint

ENDPOINTS: list[Endpoint[Any]] = [
    completions.ENDPOINT,
    chat.ENDPOINT,
    embeddings.ENDPOINT,
    tokens.TOKENIZE,
    tokens.DETOKENIZE,
]
"""What takes JSON, over HTTP and from batch files alike."""
