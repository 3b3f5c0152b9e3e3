"""Errors in OpenAI's shape."""

from typing import Any

from ggufsmith.errors import Error, printable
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
            return cls(400, str(error), "context_length_exceeded")
        return cls(400, str(error)) if isinstance(error, Error) else cls.failure(error)

    @classmethod
    def failure(cls, error: Exception) -> "Refusal":
        """For what went wrong through no fault of the request."""
        if isinstance(error, Refusal):
            return error
        return cls(500, str(error) if isinstance(error, Error) else type(error).__name__)

    def body(self, source: str) -> dict[str, Any]:
        """Clients are not told `source`, the model's path, with which messages may start."""
        message = str(self).replace(printable(source) + ": ", "the model: ", 1)
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        details = {"message": message, "type": kind, "param": self.param, "code": self.code}
        return {"error": details}
