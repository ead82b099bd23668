"""Failures, in OpenAI's shape."""

from octavo.server.bodies import Json
from octavo.server.errors import ApiError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_type(error: ApiError) -> str:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    return _TYPES.get(error.status, usual)


def error_body(error: ApiError) -> Json:
    kind = error_type(error)
    return {
        "error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}
    }
