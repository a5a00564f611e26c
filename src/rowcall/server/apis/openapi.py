"""The OpenAPI description of the routes, made from their table and from the served models."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

import msgspec

import rowcall
from rowcall.models.description import Method
from rowcall.server.context import ServerContext
from rowcall.server.http.routes import Route, quoted
from rowcall.server.slot import Slot
from rowcall.wire.codec import ModelSchema

_JSON = "application/json"


def with_description(routes: Sequence[Route]) -> list[Route]:
    """The routes, and one that describes them."""

    def describe(server: ServerContext, *_: object) -> object:
        return _document(server, routes)

    routes = [*routes, Route("GET", "/openapi.json", describe, "This description", dict[str, Any])]
    return routes


def _document(server: ServerContext, routes: Sequence[Route]) -> dict[str, Any]:
    kinds = [kind for r in routes for kind in (r.takes, r.gives, r.codec.error_type)]
    types = [kind for kind in kinds if not isinstance(kind, str | None)]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content: dict[object, object] = {kind: {kind: {}} for kind in kinds if isinstance(kind, str)}
    content |= {kind: {_JSON: {"schema": schema}} for kind, schema in zip(types, schemas, strict=True)}
    slots = list(server.repository.defaults.values())
    paths: dict[str, dict[str, Any]] = {}
    ids: set[str] = set()
    for route in routes:
        for path, slot in _paths(route, slots):
            takes, gives = content.get(route.takes), content.get(route.gives)
            query: Mapping[str, object] = {}
            if slot and route.of_model:
                own = _any_of([route.of_model(_info(slot, method)) for method in slot.describe().choices])
                takes = {kind: {"schema": body} for kind, body in {_JSON: own.takes, **own.files}.items()}
                gives, query = {_JSON: {"schema": own.gives}}, own.query
            operation = _operation(route, path, takes, gives, content[route.codec.error_type], slots)
            operation["parameters"] += [{"name": n, "in": "query", "schema": s} for n, s in query.items()]
            while operation["operationId"] in ids:  # two models' names may differ only in their punctuation
                operation["operationId"] += "_"
            ids.add(operation["operationId"])
            if server.access.api_key and not route.public:
                operation["security"] = [{"apiKey": []}]
            paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "rowcall", "version": rowcall.__version__},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _info(slot: Slot, method: Method) -> Any:
    """What a schema reads of a `ModelInfo`, also for a model that is not in memory."""
    return SimpleNamespace(**vars(method), row_axis=method.row_axis, keep=slot.config.keep or ())


def _any_of(schemas: Sequence[ModelSchema]) -> ModelSchema:
    if len(schemas) == 1:
        return schemas[0]
    takes, gives, queries, files = map(list, zip(*schemas, strict=True))
    return ModelSchema({"anyOf": takes}, {"anyOf": gives}, ChainMap(*queries), ChainMap(*files))


def _paths(route: Route, slots: Sequence[Slot]) -> Iterator[tuple[str, Slot | None]]:
    """A route whose fields are a model's own is listed for each model, at its default version."""
    paths, explains = _expanded(route.path), route.path.endswith(":explain")
    if not route.of_model:
        yield from ((path or "/", None) for path in paths)
    elif "{name}" in route.path or len(slots) == 1:
        for slot in slots:
            if slot.description and (not explains or slot.description.default.traits.is_tabular):
                yield paths[0].replace("{name}", quoted(slot.name)), slot


def _expanded(path: str) -> list[str]:
    """Without and with each part in square brackets, shortest first."""
    if not (part := re.search(r"\[([^][]*)\]", path)):
        return [path]
    both = (path[: part.start()] + text + path[part.end() :] for text in ("", part[1]))
    return list(dict.fromkeys(each for path in both for each in _expanded(path)))


def _operation(
    route: Route, path: str, takes: object, gives: object, error: object, slots: Sequence[Slot]
) -> dict[str, Any]:
    examples = {"name": [slot.name for slot in slots], "version": [slot.version for slot in slots]}
    parameters = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string", "examples": examples.get(name, [])[:1]},
        }
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    responses = {
        str(status): {"description": HTTPStatus(status).phrase} | ({"content": gives} if gives else {})
        for status in route.statuses
    }
    operation = {
        "operationId": "_".join(re.findall(r"[A-Za-z0-9]+", f"{route.method.lower()} {path}")),
        "summary": route.summary,
        "parameters": parameters,
        "responses": responses | {"default": {"description": "An error", "content": error}},
    }
    return operation | ({"requestBody": {"required": True, "content": takes}} if takes else {})
