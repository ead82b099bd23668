"""One module for each family of routes."""

from typing import Any

from octavo.server.endpoint import Endpoint
from octavo.server.openai.routes import chat, completions, embeddings, tokens

ENDPOINTS: list[Endpoint[Any]] = [
    completions.ENDPOINT,
    chat.ENDPOINT,
    embeddings.ENDPOINT,
    tokens.TOKENIZE,
    tokens.DETOKENIZE,
]
"""The endpoints that a batch file may call too."""
