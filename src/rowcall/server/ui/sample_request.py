"""A request that a served model takes, to paste into a shell or to edit on its page."""

import json
import math
import shlex
from dataclasses import replace
from typing import Any

import numpy as np

from rowcall.models.description import Description, Method
from rowcall.tensors import Array, Signature, TensorSpec
from rowcall.tensors.json_values import object_array
from rowcall.tensors.spec import to_json_text
from rowcall.wire.oip import json_tensors
from rowcall.wire.oip.datatypes import DATATYPES
from rowcall.wire.records.files import takes_a_file

_MAX_FIELD_VALUES, _MAX_TENSOR_VALUES = 32, 100
_FILES = {"image": "photo.jpg", "audio": "speech.wav"}  # by the name of the input


def _request(method: Method) -> tuple[str, int]:
    """The JSON, and how many zero bytes follow it for the tensors that are too large to write out."""
    tensors, zeros = [], 0
    for spec in method.signature.inputs:
        array = to_json_text({spec.name: example_of(method, spec)}, [spec])[spec.name]
        tensor: dict[str, Any] = {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": array.shape}
        if array.size <= _MAX_TENSOR_VALUES and spec.dtype.kind != "S":
            tensor["data"] = list(map(_short, json.loads(json_tensors.encode(array))))
        else:
            # Four zero bytes are an empty string.
            size = array.size * (4 if spec.is_string else spec.dtype.itemsize)
            tensor["parameters"] = {"binary_data_size": size}
            zeros += size
        tensors.append(tensor)
    return json.dumps({"inputs": tensors}, separators=(",", ":")), zeros


def without_data(method: Method) -> Method:
    """For a log or a stranger: the example and the categories of training give way to made-up values."""
    inputs = [
        spec.with_column(replace(spec.column, categories=(), json_sample=b"[]"))
        for spec in method.signature.inputs
    ]
    signature = Signature(inputs, method.signature.outputs)
    return replace(method, signature=signature, traits=replace(method.traits, example=None))


def curl_line(url: str, description: Description, *, with_key: bool, is_logged: bool = False) -> str:
    """`url` is the model's tensor route. For columns, texts or files, the records route is shown."""
    method, default = description.natural, description.default
    if is_logged:
        method, default = without_data(method), without_data(default)
    key = ' -H "Authorization: Bearer $ROWCALL_API_KEY"' * with_key
    address, _, name = url.removesuffix("/infer").rpartition("/v2/models/")
    plain = f"curl {shlex.quote(f'{address}/models/{name}/predict')}{key}"
    if record := _record(method):
        return f"{plain} -d {shlex.quote(json.dumps(record))}"
    if takes_a_file(method.signature) and (file := _FILES.get(method.signature.inputs[0].name)):
        return f"{plain} --data-binary @{file}"
    command, (text, zeros) = f"curl {shlex.quote(url)}{key}", _request(default)
    if not zeros:
        return f"{command} -d {shlex.quote(text)}"
    header = shlex.quote(f"Inference-Header-Content-Length: {len(text)}")
    return (
        f"(printf %s {shlex.quote(text)}; head -c {zeros} /dev/zero) | {command} -H {header} --data-binary @-"
    )


def _record(method: Method) -> dict[str, Any] | None:
    record = {}
    for spec in method.signature.inputs:
        rows = example_of(method, spec)
        if not (rows.ndim and spec.has_rows and spec.dtype.kind != "S"):
            return None
        rows = rows[:1]
        if not (
            rows.size
            and (spec.is_string or (spec.shape or ())[1:] in ((), (1,)))
            and rows.size <= _MAX_FIELD_VALUES
        ):
            return None
        value = plain_values(rows)[0]
        is_gap = isinstance(value, float) and math.isnan(value) and spec.column.takes_missing
        record[spec.name] = None if is_gap else value
    return record


def plain_values(array: Array) -> list[Any]:
    """As lists, with each float in its shortest spelling."""
    return list(map(_short, (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()))


def _short(value: object) -> object:
    if isinstance(value, list):
        return list(map(_short, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e9 else value


def example_of(method: Method, spec: TensorSpec) -> Array:
    if method.traits.example:
        return method.traits.example[spec.name]
    if spec.is_json:
        return object_array(json.loads(spec.column.json_sample)[:1] or [{}])
    shape = [1 if n is None else n for n in (spec.shape if spec.shape is not None else [None])]
    hints = spec.column
    text = hints.time.sample if hints.time else min(hints.known_strings, default="text")
    value = text.encode() if spec.dtype.kind == "S" else text
    return np.full(shape, value, object) if spec.is_string else np.zeros(shape, spec.dtype)
