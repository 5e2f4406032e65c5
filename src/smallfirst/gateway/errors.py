"""What a client is told when there is no answer."""

from smallfirst.core.messages import Json
from smallfirst.core.output import Failure, Output
from smallfirst.engines.faults import cure_for

KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None, wait: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = {"retry-after": wait} if wait and wait.isascii() and wait.isprintable() else {}

    @property
    def body(self) -> Json:
        kind = KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @classmethod
    def of(cls, model: str, output: Output) -> "Refusal":
        """The last model's failure. Only a fault of the request itself is passed on in the server's words."""
        failure = output.failure or Failure("cannot take this input", 400, output.error or "")
        if failure.blames_input:
            return cls(400, failure.detail or f"{model} {failure.reason}.", failure.code, failure.param)
        if failure.blames_setup:
            # Not the upstream's own status, which a client would take to be about its key or its route.
            message = (
                f"{model} {failure.reason}. This is for the gateway's operator to mend: {cure_for(failure, False)}"
            )
            refusal = cls(502, message, "upstream_misconfigured")
            refusal.headers["x-should-retry"] = "false"
            return refusal
        if failure.status == 429:
            return cls(
                429, f"{model} is over its rate limit or quota.", "upstream_rate_limit", wait=failure.retry_after
            )
        return cls(502, f"{model} {failure.reason}, so there is no answer. Try again.", "upstream_failed")
