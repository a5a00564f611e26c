"""The Open Inference Protocol's HTTP routes."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import httptools
import msgspec
import numpy as np

import rowcall
from rowcall.server.exchange import Exchange, Refusal
from rowcall.server.served import VERSION, Served
from rowcall.tensors import TensorSpec, listed
from rowcall.wire.datatypes import DATATYPES

_MODEL_ROUTE = re.compile(
    r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?P<call>/ready|/infer)?"
)
_SERVER_ROUTES: dict[str, dict[str, Any]] = {
    "/v2": {"name": "rowcall", "version": rowcall.__version__, "extensions": ["binary_tensor_data"]},
    "/v2/health/live": {"live": True},
    # The specification names this key "live"; KServe's client reads "ready".
    "/v2/health/ready": {"live": True, "ready": True},
}


def infer_path(name: str) -> str:
    return f"/v2/models/{quote(name, safe='')}/infer"


class Routes:
    def __init__(self, models: Mapping[str, Served]) -> None:
        self._models = models
        self._by_infer_path = {infer_path(name).encode(): served for name, served in models.items()}

    def handle(self, exchange: Exchange, body: bytes | memoryview) -> None:
        served = self._by_infer_path.get(exchange.target)
        try:
            if served is None or exchange.method != b"POST":
                served = self._route(exchange)
            if served is not None:
                if (
                    encoding := exchange.headers.get(b"content-encoding")
                ) and encoding.lower() != b"identity":
                    raise Refusal(415, f"expected an uncompressed body, got {encoding.decode('latin-1')}")
                served.infer(exchange, body)
        except Refusal as refusal:
            exchange.refuse(refusal)

    def _route(self, exchange: Exchange) -> Served | None:
        """The model that is to infer. Any other request is answered here."""
        try:
            path = (httptools.parse_url(exchange.target).path or b"").decode(errors="replace").rstrip("/")
        except httptools.HttpParserInvalidURLError:
            raise Refusal(400, "the request's target is not a URL") from None
        served, document = None, _SERVER_ROUTES.get(path)
        if match := _MODEL_ROUTE.fullmatch(path):
            served = self._find(unquote(match["name"]), match["version"])
            if match["call"] != "/infer":
                document = {"name": served.name, "ready": True} if match["call"] else _metadata(served)
        elif document is None:
            paths = ", ".join(map(infer_path, self._models))
            raise Refusal(404, f"no route {path or '/'}; inference is at {paths}")
        allowed = (b"POST",) if document is None else (b"GET", b"HEAD")
        if exchange.method not in allowed:
            refusal = Refusal(405, f"{path}: expected {allowed[0].decode()}, got {exchange.method.decode()}")
            exchange.refuse(refusal, b"Allow: %b\r\n" % b", ".join(allowed))
        elif document is None:
            return served
        else:
            exchange.reply(msgspec.json.encode(document, enc_hook=_plain))
        return None

    def _find(self, name: str, version: str | None) -> Served:
        if name not in self._models:
            raise Refusal(404, f"unknown model {name!r}: this server has {listed(self._models)}")
        if version not in (None, VERSION):
            raise Refusal(404, f"unknown version {version!r} of model {name!r}: it has version {VERSION}")
        return self._models[name]


def _metadata(served: Served) -> dict[str, Any]:
    model = served.dispatcher.pool.version.model
    document = {
        "name": served.name,
        "versions": [VERSION],
        "platform": model._platform,
        "inputs": [_tensor(spec) for spec in model.signature.inputs],
        "outputs": [_tensor(spec) for spec in model.signature.outputs],
    }
    return document if model.classes is None else document | {"classes": list(model.classes)}


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    shape = [-1] if spec.shape is None else [-1 if n is None else n for n in spec.shape]
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}


def _plain(label: object) -> object:
    return label.item() if isinstance(label, np.generic) else str(label)
