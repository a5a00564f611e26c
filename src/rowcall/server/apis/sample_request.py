"""A request that a served model takes, to paste into a shell or to edit on its page."""

import json
import shlex
from typing import Any

import numpy as np

from rowcall.models.model import Model
from rowcall.tensors import Array, TensorSpec
from rowcall.wire.oip import json_tensors
from rowcall.wire.oip.datatypes import DATATYPES


def sample_request(model: Model) -> str:
    """A JSON body. A tensor that is too large to show is declared as binary data, with no values."""
    return _request(model, 4096)[0]


def _request(model: Model, max_values: int) -> tuple[str, int]:
    """The JSON, and how many zero bytes follow it for the tensors that are too large to write out."""
    tensors, zeros = [], 0
    for spec in model.signature.inputs:
        array = model.traits.example[spec.name] if model.traits.example else _blank(spec)
        tensor: dict[str, Any] = {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": array.shape}
        if array.size <= max_values and spec.dtype.kind != "S":
            values = json.loads(json_tensors.encode(array))
            tensor["data"] = [
                int(v) if isinstance(v, float) and v.is_integer() and abs(v) < 1e9 else v for v in values
            ]
        else:
            # Four zero bytes are an empty string.
            size = array.size * (4 if spec.is_string else spec.dtype.itemsize)
            tensor["parameters"] = {"binary_data_size": size}
            zeros += size
        tensors.append(tensor)
    return json.dumps({"inputs": tensors}, separators=(",", ":")), zeros


def curl_line(url: str, model: Model, *, with_key: bool) -> str:
    text, zeros = _request(model, 100)
    command = f"curl {shlex.quote(url)}" + ' -H "Authorization: Bearer $ROWCALL_API_KEY"' * with_key
    if not zeros:
        return f"{command} -d {shlex.quote(text)}"
    header = shlex.quote(f"Inference-Header-Content-Length: {len(text)}")
    return (
        f"(printf %s {shlex.quote(text)}; head -c {zeros} /dev/zero) | {command} -H {header} --data-binary @-"
    )


def _blank(spec: TensorSpec) -> Array:
    shape = [1 if n is None else n for n in (spec.shape if spec.shape is not None else [None])]
    return np.full(shape, "text", object) if spec.is_string else np.zeros(shape, spec.dtype)
