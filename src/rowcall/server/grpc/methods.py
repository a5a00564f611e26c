"""The gRPC methods that run no model. Method X takes inference.proto's `XRequest`, and gives `XResponse`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rowcall.server import metadata
from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError
from rowcall.server.repository.control import change_model


@dataclass(frozen=True)
class Method:
    name: str
    handler: Callable[[ServerContext, Any], Any]  # returns the response's fields, or a future of them
    public: bool = False  # it needs no API key


def _model_ready(server: ServerContext, request: Any) -> object:
    try:
        server.router.find_ready(request.name, request.version)
    except HttpError:
        return {"ready": False}
    return {"ready": True}


def _model_metadata(server: ServerContext, request: Any) -> object:
    handle = server.router.find(request.name, request.version).engine.current()
    return {**metadata.model(server, handle), "rowcall": json.dumps(metadata.facts(handle))}


def _model_config(server: ServerContext, request: Any) -> object:
    return {"config": metadata.triton_config(server.router.find(request.name, request.version))}


METHODS = [
    Method("ServerLive", lambda server, _: {"live": True}, public=True),
    Method("ServerReady", lambda server, _: {"ready": server.repository.any_ready}, public=True),
    Method("ServerMetadata", lambda server, _: metadata.SERVER),
    Method("ModelReady", _model_ready),
    Method("ModelMetadata", _model_metadata),
    Method("ModelConfig", _model_config),
    Method("ModelStatistics", lambda server, r: metadata.statistics(server, r.name, r.version)),
    Method("RepositoryIndex", lambda server, r: {"models": metadata.index(server.repository, r.ready)}),
    Method("RepositoryModelLoad", lambda server, r: change_model(server, "load", r.model_name, r.parameters)),
    Method(
        "RepositoryModelUnload", lambda server, r: change_model(server, "unload", r.model_name, r.parameters)
    ),
]
