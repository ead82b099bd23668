"""Failures, before the API that was called gives them its shape."""

import logging

from octavo.core.outputs import GenerationError
from octavo.core.validation import InvalidValue, PromptTooLong
from octavo.frontend.client.streams import EngineUnavailable

_logger = logging.getLogger("octavo")


class ApiError(Exception):
    """A failure with its HTTP status. For a plain 400, raise `InvalidValue`.

    `field` is the request field to blame, and `code` names a cause that a program may act on.
    """

    def __init__(
        self, status: int, message: str, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
        self.code = code

    @staticmethod
    def of(error: Exception) -> "ApiError":
        """Classify any exception. An unexpected one is logged, and its message stays private."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLong):
            return ApiError(400, str(error), error.field, "context_length_exceeded")
        if isinstance(error, InvalidValue):
            return ApiError(400, str(error), error.field)
        if isinstance(error, EngineUnavailable):
            return ApiError(503, str(error), code="engine_unavailable")
        if isinstance(error, GenerationError):
            return ApiError(500, str(error))
        _logger.error("a request failed", exc_info=error)
        return ApiError(500, f"an unexpected {type(error).__name__}; the server's log has more")
