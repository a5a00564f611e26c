"""The Open Inference Protocol, with Triton's extensions."""

from functools import partial
from typing import Any, NotRequired, TypedDict

import msgspec

from rowcall.server import metadata
from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route, Schema, infer
from rowcall.server.repository.control import change_model
from rowcall.wire.codec import Body
from rowcall.wire.oip.http_body import InferRequest, InferResponse
from rowcall.wire.oip.http_codec import OipCodec

_CODEC = OipCodec()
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
        _CODEC,
        Schema("Run a model", InferRequest, InferResponse),
        infer,
        raw_body=True,
    ),
    Route(
        "GET",
        "/v2",
        _CODEC,
        Schema("The server's name, version and extensions", gives=metadata.ServerMetadata),
        lambda *_: metadata.SERVER,
    ),
    # This comes before the next row, which would take "stats" for a model's name.
    Route(
        "GET",
        "/v2/models/stats",
        _CODEC,
        Schema("Every model's statistics", gives=metadata.Statistics),
        _statistics,
    ),
    Route(
        "GET", _MODEL, _CODEC, Schema("A model's inputs and outputs", gives=ModelMetadataWithFacts), _model
    ),
    Route("GET", f"{_MODEL}/ready", _CODEC, Schema("Whether a model can answer", gives=ModelReady), _ready),
    Route(
        "GET",
        "/v1/models/{name}",
        _CODEC,
        Schema("The same, as KServe's first protocol asks", gives=ModelReady),
        _ready,
    ),
    Route("GET", f"{_MODEL}/config", _CODEC, Schema("Triton's config", gives=metadata.TritonConfig), _config),
    Route(
        "GET", f"{_MODEL}/stats", _CODEC, Schema("Model statistics", gives=metadata.Statistics), _statistics
    ),
    Route(
        "POST",
        "/v2/repository/index",
        _CODEC,
        Schema("Every model and its state", RepositoryRequest, list[metadata.IndexEntry]),
        _index,
    ),
    Route(
        "POST",
        "/v2/repository/models/{name}/load",
        _CODEC,
        Schema("Load a model again from its files", RepositoryRequest),
        partial(_change, "load"),
    ),
    Route(
        "POST",
        "/v2/repository/models/{name}/unload",
        _CODEC,
        Schema("Stop serving a model", RepositoryRequest),
        partial(_change, "unload"),
    ),
]
