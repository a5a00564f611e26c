"""A model's own requests and replies, as JSON Schema."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowcall.tensors import TensorSpec
from rowcall.tensors.explanations import BASE, CONTRIBUTIONS, REASONS, SCALE, column_names
from rowcall.tensors.top_k import TopK, score_outputs
from rowcall.wire.codec import ModelInfo, ModelSchema
from rowcall.wire.records.files import takes_a_file

JsonSchema = dict[str, Any]

_MAX_EXAMPLES = 20
_FILE = {"type": "string", "format": "binary"}
_TOP_K = {"type": "integer", "minimum": 1, "description": "Give the best classes in place of the scores."}
_EXPLAIN: JsonSchema = {"type": "boolean", "description": "Add each column's contribution to the raw score."}
_REASONS = {
    "type": "integer",
    "minimum": 1,
    "description": "Add the columns that push most towards the answer.",
}


def records(model: ModelInfo) -> ModelSchema:
    record, answer, query = _input_record(model), _output_record(model), {}
    if len(scores := score_outputs(model.signature.outputs)) == 1:
        query["top_k"] = _TOP_K
        top_class, top_score = TopK(1, model.signature.outputs).names
        ranked = {
            top_class: _list({"type": ["string", "number", "boolean"]}),
            top_score: _list({"type": "number"}),
        }
        answer["required"].remove(scores[0].name)
        answer["properties"] |= {name: s | {"description": "Only with top_k."} for name, s in ranked.items()}
    if model.traits.is_tabular:
        query |= {"explain": _EXPLAIN, "reasons": _REASONS}
        answer["properties"] |= _explanation(model)
    takes, gives = {"anyOf": [record, _rows(model, record)]}, {"anyOf": [answer, _list(answer)]}
    if not takes_a_file(model.signature):
        return ModelSchema(takes, gives, query)
    form = _object({model.signature.inputs[0].name: _FILE})
    return ModelSchema(takes, gives, query, {"application/octet-stream": _FILE, "multipart/form-data": form})


def tf_serving(model: ModelInfo) -> ModelSchema:
    """Only the form with named instances."""
    takes = _object({"instances": _rows(model, _input_record(model))})
    return ModelSchema(takes, {"anyOf": [_predictions(model), _object({"outputs": {}})]})


def kserve_explain(model: ModelInfo) -> ModelSchema:
    why = _object(_explanation(model)) | {"required": [BASE, CONTRIBUTIONS, SCALE]}
    gives = _object(_predictions(model)["properties"] | {"explanations": _list(why)})
    return ModelSchema(tf_serving(model).takes, gives, {"reasons": _REASONS})


def _explanation(model: ModelInfo) -> JsonSchema:
    number, text = {"type": "number"}, {"type": "string"}
    return {
        BASE: number,
        CONTRIBUTIONS: _object(dict.fromkeys(column_names(model.signature.inputs), number)),
        SCALE: text,
        REASONS: _list(_object({"column": text, "value": {}, "contribution": number})),
    }


def mlflow(model: ModelInfo) -> ModelSchema:
    """Only the form with records."""
    gives = _object({"predictions": {}}) if model.traits.mlflow_reply else _predictions(model)
    return ModelSchema(_object({"dataframe_records": _rows(model, _input_record(model))}), gives)


def _predictions(model: ModelInfo) -> JsonSchema:
    fields = (record := _output_record(model))["properties"]
    for spec in model.signature.outputs:
        if spec.dtype.kind == "S":  # each protocol has its own way to write bytes
            fields[spec.name] = {}
    bare = [fields[model.signature.outputs[0].name]] if len(model.signature.outputs) == 1 else []
    forms = bare + [record] * (len(fields) > 1)
    return _object({"predictions": _list(forms[0] if len(forms) == 1 else {"anyOf": forms})})


def _input_record(model: ModelInfo) -> JsonSchema:
    whole = model.signature.takes_whole
    fields = {spec.name: _field(spec, _input_value(spec), whole) for spec in model.signature.inputs}
    return _object(fields, model.keep)


def _output_record(model: ModelInfo) -> JsonSchema:
    whole, loose = model.row_axis.gives_whole, model.traits.loose_shapes
    return _object(
        {
            spec.name: {} if loose else _field(spec, {"type": _types(spec, spec.dtype.kind in "fUS")}, whole)
            for spec in model.signature.outputs
        },
        model.keep,
    )


def _rows(model: ModelInfo, record: JsonSchema) -> JsonSchema:
    many = model.row_axis.takes_many_rows
    return _list(record, None if many else 1)


def _input_value(spec: TensorSpec) -> JsonSchema:
    hints = spec.column
    schema: JsonSchema = {"type": _types(spec, hints.takes_missing)}
    if spec.dtype.kind in "iu":
        schema |= {"minimum": int(np.iinfo(spec.dtype).min), "maximum": int(np.iinfo(spec.dtype).max)}
    elif spec.dtype.kind == "f" and spec.dtype.itemsize < 8:
        schema |= {"minimum": float(np.finfo(spec.dtype).min), "maximum": float(np.finfo(spec.dtype).max)}
    if hints.takes_integers:
        schema["type"] = ["string", "integer", *["null"] * hints.takes_missing]
    if hints.time:
        schema |= {"description": f"Expects {hints.time}.", "examples": [hints.time.sample]}
        if hints.time.unit == "D" or hints.time.zone:  # JSON Schema has no format for a time without a zone
            schema["format"] = "date-time" if hints.time.zone else "date"
    elif hints.known_strings:  # not an `enum`, since a model may take a category that it has not seen
        schema["examples"] = sorted(hints.known_strings)[:_MAX_EXAMPLES]
    return schema


def _types(spec: TensorSpec, nullable: bool) -> str | list[str]:
    name = {"b": "boolean", "i": "integer", "u": "integer", "f": "number"}.get(spec.dtype.kind, "string")
    return [name, "null"] if nullable else name


def _field(spec: TensorSpec, value: JsonSchema, whole: bool) -> JsonSchema:
    if spec.is_json:
        value = {"description": "Any JSON value."}
    if spec.shape is None:
        return {"description": f"Values of {spec.dtype.name}, in any shape."}
    axes: Sequence[int | None] = spec.shape if whole else spec.shape[1:]
    for length in reversed(axes):
        value = _list(value, length)
    return value


def _list(item: JsonSchema, length: int | None = None) -> JsonSchema:
    return {"type": "array", "items": item} | (
        {} if length is None else {"minItems": length, "maxItems": length}
    )


def _object(fields: JsonSchema, keep: Sequence[str] = ()) -> JsonSchema:
    known = {name: {"description": "It passes through."} for name in keep} | fields
    return {"type": "object", "properties": known, "required": list(fields), "additionalProperties": False}
