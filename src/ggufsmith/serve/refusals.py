"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from ggufsmith.errors import Error, error_line
from ggufsmith.runtime.prompts import ContextExceeded


class Refusal(Error):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextExceeded):
            return cls(400, _for_clients(error), "context_length_exceeded")
        return cls(400, _for_clients(error)) if isinstance(error, Error) else cls.failure(error)

    @classmethod
    def unsupported(cls, field: str, way_out: str = "leave it out") -> "Refusal":
        message = f"{field} is not supported; {way_out}"
        return cls(400, message, "unsupported_parameter", field.partition(".")[0])

    @classmethod
    def failure(cls, error: Exception) -> "Refusal":
        """For what went wrong through no fault of the request."""
        if isinstance(error, Refusal):
            return error
        return cls(500, _for_clients(error) if isinstance(error, Error) else type(error).__name__)

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


def _for_clients(error: Error) -> str:
    """They are not told the model's path."""
    return error_line(error.cause, error.way_out, "the model" if error.file else None)
