"""grpc.health.v1, which Kubernetes and load balancers call. It says SERVING while any model is ready."""

from typing import Any

from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError
from rowcall.server.grpc.rpc import Rpc
from rowcall.wire.codec import Body
from rowcall.wire.oip.grpc_messages import SERVICE, serialize


def _health(server: ServerContext, service: str) -> str:
    if service not in ("", SERVICE):
        return "SERVICE_UNKNOWN"
    return "SERVING" if server.repository.any_ready else "NOT_SERVING"


def check_health(server: ServerContext, request: Any) -> object:
    if (status := _health(server, request.service)) == "SERVICE_UNKNOWN":
        raise HttpError(404, f"expected no service or {SERVICE}, got {request.service[:80]!r}")
    return {"status": status}


class WatchHealth(Rpc):
    """Sends the status at once, and each change within a tick."""

    _service: str | None = None
    _status: str = ""

    def on_message(self, message: Body, compressed: bool) -> None:
        self._service = self.parse("HealthCheckRequest", message, compressed).service[:80]
        self.on_tick()

    def on_tick(self) -> None:
        if self._service is not None:
            self._report(_health(self.method.server, self._service))
        super().on_tick()

    def on_stop(self) -> None:
        self._report("NOT_SERVING")
        self.end(HttpError(503, "the server is stopping"))

    def _report(self, status: str) -> None:
        if status != self._status:
            self._status = status
            self.send([serialize("HealthCheckResponse", {"status": status})])
