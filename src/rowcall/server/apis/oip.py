"""The Open Inference Protocol, with Triton's extensions."""

from functools import partial
from typing import Any, NotRequired, TypedDict

import msgspec

from rowcall.server import metadata
from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route, infer
from rowcall.server.repository.control import change_model
from rowcall.wire.codec import Body
from rowcall.wire.oip.http_body import InferRequest, InferResponse
from rowcall.wire.oip.http_codec import OipCodec

_MODEL = "/v2/models/{name}[/versions/{version}]"


class RepositoryRequest(msgspec.Struct):
    ready: bool = False
    parameters: dict[str, msgspec.Raw] = {}


class ModelReady(TypedDict):
    name: str
    ready: bool


class ModelMetadataWithFacts(metadata.ModelMetadata):
    classes: NotRequired[list[Any]]
    rowcall: metadata.Facts


def _model(server: ServerContext, _: Exchange, __: Body, name: str, version: str | None) -> object:
    slot = server.router.find(name, version)
    description = slot.describe()
    classes = metadata.classes(description.natural)
    return {
        **metadata.model(server, name, description.natural),
        **({} if classes is None else {"classes": classes}),
        "rowcall": metadata.facts(description, slot.fingerprint),
    }


def _ready(server: ServerContext, _: Exchange, __: Body, name: str, version: str | None = None) -> ModelReady:
    return {"name": server.router.find_ready(name, version).name, "ready": True}


def _config(server: ServerContext, _: Exchange, __: Body, name: str, version: str | None) -> object:
    return metadata.triton_config(server.router.find(name, version))


def _statistics(server: ServerContext, _: Exchange, __: Body, *name_and_version: str | None) -> object:
    return metadata.statistics(server, *name_and_version)


def _index(server: ServerContext, _: Exchange, request: RepositoryRequest) -> object:
    return metadata.index(server.repository, request.ready)


def _change(
    action: str, server: ServerContext, exchange: Exchange, request: RepositoryRequest, name: str
) -> None:
    exchange.reply_after(change_model(server, action, name, request.parameters))


ROUTES = [
    Route(
        "POST",
        f"{_MODEL}/infer",
        infer,
        "Run a model",
        InferResponse,
        InferRequest,
        OipCodec(),
        raw_body=True,
    ),
    Route(
        "GET",
        "/v2",
        lambda *_: metadata.SERVER,
        "The server's name, version and extensions",
        metadata.ServerMetadata,
    ),
    # This comes before the next row, which would take "stats" for a model's name.
    Route("GET", "/v2/models/stats", _statistics, "Every model's statistics", metadata.Statistics),
    Route("GET", _MODEL, _model, "A model's inputs and outputs", ModelMetadataWithFacts),
    Route("GET", f"{_MODEL}/ready", _ready, "Whether a model can answer", ModelReady),
    Route("GET", "/v1/models/{name}", _ready, "The same, as KServe's first protocol asks", ModelReady),
    Route("GET", f"{_MODEL}/config", _config, "Triton's config", metadata.TritonConfig),
    Route("GET", f"{_MODEL}/stats", _statistics, "Model statistics", metadata.Statistics),
    Route(
        "POST",
        "/v2/repository/index",
        _index,
        "Every model and its state",
        list[metadata.IndexEntry],
        RepositoryRequest,
    ),
    Route(
        "POST",
        "/v2/repository/models/{name}/load",
        partial(_change, "load"),
        "Load a model again from its files",
        takes=RepositoryRequest,
    ),
    Route(
        "POST",
        "/v2/repository/models/{name}/unload",
        partial(_change, "unload"),
        "Stop serving a model",
        takes=RepositoryRequest,
    ),
]
