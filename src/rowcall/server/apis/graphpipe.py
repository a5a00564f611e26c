"""GraphPipe's API. A server with one model also answers at "/", where GraphPipe's clients call by default."""

from typing import TypedDict

import rowcall
from rowcall.server import metadata
from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route, infer, where_json_goes
from rowcall.tensors import TensorSpec
from rowcall.wire import json_text
from rowcall.wire.codec import Body, JsonCodec
from rowcall.wire.graphpipe.codec import (
    GraphPipeCodec,
    encode_metadata,
    is_metadata_request,
    is_text,
    type_number,
)

_JSON = JsonCodec()
_PATH = "[/graphpipe/{name}[/versions/{version}]]"
_NAMED_PATH = "/graphpipe/NAME"
_FLATBUFFERS = "application/octet-stream"
_SERVER = f"rowcall {rowcall.__version__}"


class GraphPipeTensor(TypedDict):
    name: str
    description: str
    shape: list[int]
    type: int


class GraphPipeMetadata(TypedDict):
    name: str
    version: str
    server: str
    description: str
    inputs: list[GraphPipeTensor]
    outputs: list[GraphPipeTensor]
    status: str  # KServe's first protocol asks at "/" whether the server is alive


def _post(
    server: ServerContext, exchange: Exchange, body: Body, name: str | None, version: str | None
) -> None:
    compressed = b"content-encoding" in exchange.headers
    if b"json" in exchange.headers.get(b"content-type", b"") if compressed else is_text(body):
        exchange.codec = _JSON
        raise HttpError(400, f"expected a GraphPipe message, in FlatBuffers; {where_json_goes(server)}")
    if len(body) >= 100 or compressed or not is_metadata_request(body):
        infer(server, exchange, body, name or server.router.only_name(_NAMED_PATH), version)
        return
    exchange.codec = _JSON  # GraphPipe's metadata reply has no field for an error
    slot = server.router.find(name or server.router.only_name(_NAMED_PATH), version)
    description = slot.describe()
    facts = json_text.encode({"rowcall": metadata.facts(description, slot.fingerprint)}).decode()
    exchange.reply(
        b"", [encode_metadata(slot.name, slot.version, _SERVER, facts, description.natural.signature)]
    )


def _get(
    server: ServerContext, _: Exchange, __: Body, name: str | None, version: str | None
) -> GraphPipeMetadata:
    slot = server.router.find(name or server.router.only_name(f"{_NAMED_PATH} or /v2/models/NAME"), version)
    signature = slot.describe().natural.signature
    return {
        "name": slot.name,
        "version": slot.version,
        "server": _SERVER,
        "description": "",
        "inputs": [_tensor(spec) for spec in signature.inputs],
        "outputs": [_tensor(spec) for spec in signature.outputs],
        "status": "alive",
    }


def _tensor(spec: TensorSpec) -> GraphPipeTensor:
    shape = metadata.tensor(spec)["shape"]
    return {"name": spec.name, "description": "", "shape": shape, "type": type_number(spec.dtype)}


ROUTES = [
    Route(
        "POST",
        _PATH,
        _post,
        "Run a model, or get its metadata",
        _FLATBUFFERS,
        _FLATBUFFERS,
        GraphPipeCodec(),
        raw_body=True,
    ),
    Route("GET", _PATH, _get, "A model's inputs and outputs", GraphPipeMetadata),
]
