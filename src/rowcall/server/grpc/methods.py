"""The unary gRPC methods that run no model. Method X takes the message `XRequest`, and gives `XResponse`."""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from rowcall.server import metadata
from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError
from rowcall.server.grpc.health import check_health
from rowcall.server.grpc.rpc import Rpc, logged
from rowcall.server.repository.control import change_model
from rowcall.server.slot import Untried
from rowcall.wire.codec import Body
from rowcall.wire.oip.grpc_messages import serialize


class Unary(Rpc):
    def on_message(self, message: Body, compressed: bool) -> None:
        self._answer(self.parse(f"{self.method.name}Request", message, compressed))

    def _answer(self, request: Any) -> None:
        try:
            fields = HANDLERS[self.method.name](self.method.server, request)
            if asyncio.isfuture(fields):
                fields.add_done_callback(self._on_done)
            else:
                self.send([serialize(f"{self.method.name}Response", fields)], True)
        except Untried as untried:
            untried.retry(partial(self._answer, request), self.end)
        except Exception as error:
            self.end(logged(error))

    def _on_done(self, future: "asyncio.Future[None]") -> None:
        if error := future.exception():
            self.end(logged(error))
        else:
            self.send([b""], True)


def _model_ready(server: ServerContext, request: Any) -> object:
    try:
        server.router.find_ready(request.name, request.version)
    except HttpError:
        return {"ready": False}
    return {"ready": True}


def _model_metadata(server: ServerContext, request: Any) -> object:
    slot = server.router.find(request.name, request.version)
    description = slot.describe()
    facts = json.dumps(metadata.facts(description, slot.fingerprint))
    return {**metadata.model(server, slot.name, description.natural), "rowcall": facts}


def _model_config(server: ServerContext, request: Any) -> object:
    return {"config": metadata.triton_config(server.router.find(request.name, request.version))}


# Each returns the response's fields, or a future if the response has none.
HANDLERS: dict[str, Callable[[ServerContext, Any], Any]] = {
    "HealthCheck": check_health,
    "ServerLive": lambda server, _: {"live": True},
    "ServerReady": lambda server, _: {"ready": server.repository.any_ready},
    "ServerMetadata": lambda server, _: metadata.SERVER,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": lambda server, r: metadata.statistics(server, r.name, r.version),
    "RepositoryIndex": lambda server, r: {"models": metadata.index(server.repository, r.ready)},
    "RepositoryModelLoad": lambda server, r: change_model(server, "load", r.model_name, r.parameters),
    "RepositoryModelUnload": lambda server, r: change_model(server, "unload", r.model_name, r.parameters),
}
