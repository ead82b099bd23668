"""Failures, in OpenAI's shape."""

import logging
from typing import Any

from octavo.core.outputs import GenerationError
from octavo.core.validation import InvalidValue, PromptTooLong
from octavo.frontend.client.streams import EngineUnavailable

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_logger = logging.getLogger("octavo")


class ApiError(Exception):
    """A failure with its HTTP status. For a plain 400, raise `InvalidValue`."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @staticmethod
    def of(error: Exception) -> "ApiError":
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

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }
