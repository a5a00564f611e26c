"""Plain JSON rows: rowcall's own route, TensorFlow Serving's and KServe's `:predict`, and MLflow's."""

from typing import Any
from urllib.parse import parse_qsl

from rowcall.errors import InvalidInput
from rowcall.server.apis.csv_body import CsvCodec
from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route, infer
from rowcall.tensors import listed
from rowcall.wire.codec import Body
from rowcall.wire.records import schema
from rowcall.wire.records.codec import RecordsCodec
from rowcall.wire.records.files import FileCodec, is_json
from rowcall.wire.records.mlflow import MlflowCodec
from rowcall.wire.records.tf_serving import ExplainCodec, TfServingCodec

_MLFLOW = MlflowCodec()
# MLflow also takes Parquet. That is left out, since a damaged footer makes pyarrow end the process.
_MLFLOW_CODECS = {
    # The last two are what clients send when they are told no type.
    **dict.fromkeys(("application/json", "application/x-www-form-urlencoded", ""), _MLFLOW),
    "text/csv": CsvCodec(),
}


def _predict(server: ServerContext, exchange: Exchange, body: Body, name: str, version: str | None) -> None:
    options: tuple[Any, ...] = ()
    if query := _query(exchange, "top_k", "explain", "reasons"):
        if (explain := query.get("explain", "false").lower()) not in ("true", "false"):
            raise InvalidInput(f"explain: expected true or false, got {query['explain']!r:.40}")
        options = _count(query, "top_k"), explain == "true", _count(query, "reasons")
        exchange.codec = RecordsCodec(*options)
    if not is_json(body):
        exchange.codec = FileCodec(exchange.headers.get(b"content-type", b"").decode("latin-1"), *options)
    infer(server, exchange, body, name, version)


def _instances(server: ServerContext, exchange: Exchange, body: Body, name: str, version: str | None) -> None:
    _query(exchange)
    infer(server, exchange, body, name, version)


def _explain(server: ServerContext, exchange: Exchange, body: Body, name: str, version: str | None) -> None:
    exchange.codec = ExplainCodec(None, True, _count(_query(exchange, "reasons"), "reasons"))
    infer(server, exchange, body, name, version)


def _invocations(server: ServerContext, exchange: Exchange, body: Body) -> None:
    _query(exchange)
    content_type = exchange.headers.get(b"content-type", b"").decode("latin-1").lower()
    media_type, *parameters = content_type.replace(" ", "").replace('"', "").split(";")
    if media_type not in _MLFLOW_CODECS or set(parameters) - {"charset=utf-8", ""}:
        raise HttpError(415, f"expected JSON or CSV in UTF-8, got {content_type!r:.80}")
    exchange.codec = _MLFLOW_CODECS[media_type]
    infer(server, exchange, body, server.router.only_name("/models/NAME/predict"), None)


def _query(exchange: Exchange, *known: str) -> dict[str, str]:
    if not (text := exchange.target.partition(b"?")[2]):
        return {}
    values = {}
    for name, value in parse_qsl(text.decode("latin-1"), keep_blank_values=True):
        if name not in known:
            raise InvalidInput(f"unknown parameter {name!r:.40}: this route takes {listed(known)}")
        if name in values:
            raise InvalidInput(f"{name}: expected it once, got it twice")
        values[name] = value
    return values


def _count(query: dict[str, str], name: str) -> int | None:
    if (text := query.get(name)) is None:
        return None
    if not (text.isascii() and text.isdigit() and text.strip("0")):
        raise InvalidInput(f"{name}: expected a whole number from 1 up, got {text!r:.40}")
    return int(text.lstrip("0")[:10])  # more than any model has classes or columns


ROUTES = [
    Route(
        "POST",
        "/models/{name}[/versions/{version}]/predict",
        _predict,
        "Run the model on a record, a list of them, or a file",
        of_model=schema.records,
        codec=RecordsCodec(),
        raw_body=True,
    ),
    Route(
        "POST",
        "/v1/models/{name}[/versions/{version}]:predict",
        _instances,
        "Run the model, as TensorFlow Serving and KServe do",
        of_model=schema.tf_serving,
        codec=TfServingCodec(),
        raw_body=True,
    ),
    Route(
        "POST",
        "/v1/models/{name}[/versions/{version}]:explain",
        _explain,
        "Run the model and explain its answers, as KServe does",
        of_model=schema.kserve_explain,
        codec=ExplainCodec(),
        raw_body=True,
    ),
    Route(
        "POST",
        "/invocations",
        _invocations,
        "Run the only model, as MLflow does",
        of_model=schema.mlflow,
        codec=_MLFLOW,
        raw_body=True,
    ),
]
