"""A shell command that calls a served model."""

import json
import shlex
from typing import Any

import numpy as np

from rowcall.models import Model
from rowcall.tensors import Array, TensorSpec
from rowcall.wire import json_tensors
from rowcall.wire.datatypes import DATATYPES

_WRITTEN_OUT = 100  # values; a larger tensor is sent as binary zeros


def curl_line(url: str, model: Model) -> str:
    tensors, zeros = [], 0
    for spec in model.signature.inputs:
        array = model._example[spec.name] if model._example else _blank(spec)
        tensor: dict[str, Any] = {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": array.shape}
        if array.size <= _WRITTEN_OUT and spec.dtype.kind != "S":
            values = json.loads(json_tensors.encode(array))
            tensor["data"] = [
                int(v) if isinstance(v, float) and v.is_integer() and abs(v) < 1e9 else v for v in values
            ]
        else:
            size = array.size * (
                4 if spec.is_string else spec.dtype.itemsize
            )  # four zeros are an empty string
            tensor["parameters"] = {"binary_data_size": size}
            zeros += size
        tensors.append(tensor)
    text = json.dumps({"inputs": tensors}, separators=(",", ":"))
    command = f"curl {shlex.quote(url)}"
    if not zeros:
        return f"{command} -d {shlex.quote(text)}"
    header = shlex.quote(f"Inference-Header-Content-Length: {len(text)}")
    return (
        f"(printf %s {shlex.quote(text)}; head -c {zeros} /dev/zero) | {command} -H {header} --data-binary @-"
    )


def _blank(spec: TensorSpec) -> Array:
    shape = [1 if n is None else n for n in (spec.shape if spec.shape is not None else [None])]
    return np.full(shape, "text", object) if spec.is_string else np.zeros(shape, spec.dtype)
