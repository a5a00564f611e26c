"""The requests, replies and errors of MLflow's scoring server."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import msgspec

from rowcall.errors import InvalidInput
from rowcall.tensors import Signature, Tensors, listed
from rowcall.tensors.methods import PARAMS, method_for
from rowcall.wire import json_text
from rowcall.wire.codec import Body, DecodedRequest, ModelInfo, Reply
from rowcall.wire.records.codec import PREDICTIONS, Envelope, RecordsCodec
from rowcall.wire.records.layouts import from_inputs, from_instances, from_table, only_key, with_bytes

_CODES = {
    401: "UNAUTHENTICATED",
    404: "RESOURCE_DOES_NOT_EXIST",
    500: "INTERNAL_ERROR",
    503: "TEMPORARILY_UNAVAILABLE",
}


class MlflowError(msgspec.Struct):
    error_code: str
    message: str


class _Split(msgspec.Struct, forbid_unknown_fields=True):
    data: list[Any]
    columns: list[str | int] | None = None
    index: Any = None


def from_frame(columns: list[Any], rows: list[Any], model: ModelInfo) -> tuple[str, list[Any]]:
    first = rows[0] if rows and isinstance(rows[0], list | tuple) else ()
    method = method_for(model.choices, dict(zip(columns, first, strict=False)))
    return method, from_table(columns, rows, model.choices[method], model.keep)


def _from_split(value: Any, model: ModelInfo) -> tuple[str, list[Any]]:
    try:
        frame = msgspec.convert(value, _Split)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"dataframe_split: {error}") from None
    if frame.columns is None or frame.columns == list(range(len(frame.columns))):  # pandas' default names
        method = method_for(model.choices, frame.data)
        return method, from_instances(frame.data, model.choices[method])
    return from_frame(frame.columns, frame.data, model)


def _from_records(records: Any, signature: Signature, keep: Sequence[str]) -> list[Any]:
    if type(records) is not list or not records or type(records[0]) is not dict or len(signature.inputs) > 1:
        return from_instances(records, signature)
    for number, record in enumerate(records):
        if type(record) is not dict or record.keys() != records[0].keys():
            raise InvalidInput(f"record {number}: expected the fields of record 0, {listed(records[0])}")
    return from_table(
        list(records[0]), [[record[key] for key in records[0]] for record in records], signature, keep
    )


def _without_extras(records: list[Any], signature: Signature, keep: Sequence[str]) -> list[Any]:
    """MLflow leaves out the columns that a signature of named columns lacks."""
    if not records or type(records[0]) is not dict or len(records[0]) <= len(signature.inputs):
        return records
    if not all(spec.column.by_name for spec in signature.inputs):
        return records
    names = {spec.name for spec in signature.inputs}
    return [
        {name: record[name] for name in (*names, *keep) if name in record}
        if type(record) is dict and record.keys() > names
        else record
        for record in records
    ]


@dataclass(frozen=True, eq=False)
class _Envelope(Envelope):
    keys: Mapping[str, str | None] = field(default_factory=dict)  # an output's name in the reply, or None
    as_lists: bool = False  # a row's values go without their names
    params: str = ""


@lru_cache(1024)  # requests share a template only if their envelope is the same object
def _envelope(form: str, names: tuple[str, ...], key: str | None) -> _Envelope:
    """For `Traits.mlflow_reply`. `key` is what MLflow calls the first output, if not its name."""
    if form == "columns":
        return _Envelope(b'{"predictions":', b"}", by_column=True)
    keys = dict.fromkeys(names[1:]) if form == "first" else {names[0]: key} if key else {}
    as_lists = form == "lists" and len(names) > 1
    return _Envelope(PREDICTIONS.before, PREDICTIONS.after, form != "records", keys=keys, as_lists=as_lists)


_LAYOUTS = {"instances": from_instances, "inputs": from_inputs}
_FORMS = "dataframe_split", "dataframe_records", *_LAYOUTS


class MlflowCodec(RecordsCodec):
    nan, infinity = b"NaN", b"Infinity"
    error_type = MlflowError

    def read(self, body: Body, model: ModelInfo) -> tuple[str, list[Any], Envelope]:
        method, records, params = self._records(body, model)
        signature = model.choices[method]
        binary = [spec.name for spec in signature.inputs if spec.dtype.kind == "S"]
        records = with_bytes(_without_extras(records, signature, model.keep), binary, lambda text: text)
        answering = model.method(method := PARAMS if params else method)
        outputs = answering.signature.outputs
        names = tuple([spec.name for spec in outputs])
        envelope = _envelope(answering.traits.mlflow_reply, names, outputs[0].column.name)
        return method, records, replace(envelope, params=params) if params else envelope

    def decode(self, body: Body, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        request = super().decode(body, json_size, model)
        request.config = request.envelope.params
        return request

    def to_rows(self, outputs: Tensors, envelope: Any) -> list[Any]:
        if keys := envelope.keys:
            outputs = {key: array for name, array in outputs.items() if (key := keys.get(name, name))}
        rows = super().to_rows(outputs, envelope)
        return [list(row.values()) for row in rows] if envelope.as_lists else rows

    def bytes_to_json(self, name: str, value: bytes) -> object:
        return base64.b64encode(value).decode()

    def encode_error(self, status: int, message: str) -> tuple[int, Reply]:
        return status, (json_text.encode(MlflowError(_CODES.get(status, "BAD_REQUEST"), message)), ())

    def _records(self, body: Body, model: ModelInfo) -> tuple[str, list[Any], str]:
        """The method, the records, and any parameters as JSON."""
        document, params = self.parse_json(body), ""
        key = only_key(document, _FORMS, ["params"])
        known, is_mlflow_model = model.traits.mlflow_parameters, bool(model.traits.mlflow_reply)
        # MLflow hands no parameters to a model that declares none, so they change no answer there either.
        if (given := document.get("params")) not in (None, {}) and (known or not is_mlflow_model):
            if not known or type(given) is not dict:
                raise InvalidInput(f"params: expected an object with the model's parameters: {listed(known)}")
            params = json.dumps(given, sort_keys=True)
        if key == "dataframe_split":
            return *_from_split(document[key], model), params
        method = method_for(model.choices, document[key])
        if key == "dataframe_records":
            return method, _from_records(document[key], model.choices[method], model.keep), params
        return method, _LAYOUTS[key](document[key], model.choices[method]), params
