"""One module for each family of routes."""

from typing import Any

from octavo.server.endpoint import Endpoint
from octavo.server.openai.routes import chat, classify, completions, embeddings, scores, tokens

ENDPOINTS: list[Endpoint[Any]] = [
    completions.ENDPOINT,
    chat.ENDPOINT,
    *embeddings.ENDPOINTS,
    classify.ENDPOINT,
    *scores.ENDPOINTS,
    tokens.TOKENIZE,
    tokens.DETOKENIZE,
]
"""The endpoints that a batch file may call too."""
